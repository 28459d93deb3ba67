"""The built-in sources that take one file each."""
