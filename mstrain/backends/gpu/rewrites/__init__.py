"""Changes to a graph or its kernels that let the libraries do more, or do it faster."""
