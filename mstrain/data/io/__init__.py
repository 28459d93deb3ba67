"""Finding, downloading and reading data files."""
