"""From a scheduled kernel to LLVM IR."""
