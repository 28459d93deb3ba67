"""Which release of mstrain this is."""

import tomllib
from importlib import metadata
from pathlib import Path


def version() -> str:
    """A clone that was never installed has it only in its pyproject.toml."""
    try:
        return metadata.version("mstrain")
    except metadata.PackageNotFoundError:
        text = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
        return str(tomllib.loads(text)["project"]["version"])
