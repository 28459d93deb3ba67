"""Looking at a user's data, and writing a first config for it."""
