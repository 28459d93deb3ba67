"""Python's own control flow on traced tensors, by converting the functions that have it."""
