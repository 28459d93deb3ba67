"""Models in Hugging Face's format: their files, blocks, weights' names and tokenizers."""
