"""Everything that asks the operating system: files, caches, resources and processes."""
