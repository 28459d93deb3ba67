"""Choosing each kernel's tiles, blocks and buffers."""
