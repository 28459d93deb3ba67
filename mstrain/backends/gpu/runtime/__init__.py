"""The device, its arrays, and running a plan on it."""
