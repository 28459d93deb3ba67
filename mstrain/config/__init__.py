"""From YAML to validated, typed settings that remember their lines."""

from collections.abc import Iterable, Mapping
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Any

# These fill the registry with the built-in types.
import mstrain.data
import mstrain.models  # noqa: F401
from mstrain.config.keys import UnknownKeyError, read_settings
from mstrain.config.located import Entry, Location
from mstrain.config.merging import apply_override, read_config, with_bases
from mstrain.config.navigation import Navigator
from mstrain.config.settings import Config

__all__ = ["Config", "load", "merged", "validated"]


def load(source: str | PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    """Read a config from a file or mapping, applying `extends` and `key=value` overrides."""
    return validated(merged(source, overrides))


def merged(source: str | PathLike[str] | Mapping[str, Any], overrides: Iterable[str]) -> Entry:
    """Return the merged config without validating it or running its plugins."""
    if isinstance(source, Mapping):
        entry = with_bases(Entry.of(source, Location("the config")))
    else:
        entry = read_config(Path(expanduser(source)))
    for override in overrides:
        entry = apply_override(entry, override)
    return entry


def validated(entry: Entry) -> Config:
    try:
        return read_settings(Config, entry, "the config")
    except UnknownKeyError as error:
        raise error.with_location_advice(Navigator(entry).homes()) from None
