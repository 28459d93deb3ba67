"""Recording the tensors of a training step, cell by cell."""
