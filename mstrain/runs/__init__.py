"""The stored format of a run: its folder, checkpoints and logs."""
