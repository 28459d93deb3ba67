"""From a scheduled kernel to CUDA C."""
