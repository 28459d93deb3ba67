"""Graph rewrites for the CPU, written in tensor code."""
