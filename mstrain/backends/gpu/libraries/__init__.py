"""Calls into cuBLASLt, cuDNN and NVRTC."""
