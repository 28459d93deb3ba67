"""Running the Python files and modules that a config names, so that their types register."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from mstrain.compat import mindspore_on_demand
from mstrain.config.located import Entry, Location
from mstrain.core.scope import PACKAGE_FOLDER
from mstrain.errors import MstrainError, UsageError


def load_plugins(entry: Entry) -> tuple[str, ...]:
    """Load each plugin, and return names that find them from any folder."""
    with mindspore_on_demand():
        return tuple(map(_load, entry.items()))


def _load(entry: Entry) -> str:
    name = entry.word("a Python file or module")
    is_module = all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py")
    nearby = [
        Entry.of(name + ending, entry.location).path() for ending in ("", ".py", "/__init__.py")
    ]
    files = [path for path in nearby if path.suffix == ".py" and os.path.isfile(path)]
    if files:
        _run_file(files[0], entry.location)
        return str(files[0])
    if not is_module:
        raise entry.location.error(
            f"there is no Python file {nearby[0]}; correct the path under `plugins`"
        )
    _import_module(name, entry.location)
    return name


def _import_module(name: str, location: Location) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise location.error(
                f"there is no module `{name}`; install it, or give the path of a .py file"
            ) from None
        raise plugin_failure(location, f"the plugin {name}", error) from error


def _run_file(path: Path, location: Location) -> None:
    home = path.parent if path.name == "__init__.py" else path
    if getattr(sys.modules.get(home.stem), "__file__", None) == str(path):
        return  # the calling program has imported it
    # Under its bare name, a plugin called `random.py` would displace the library's module.
    spec = importlib.util.spec_from_file_location(f"mstrain_plugin_{home.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(home.parent))  # lets it import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise plugin_failure(location, f"the plugin {home.name}", error) from error
    finally:
        sys.path.remove(str(home.parent))


def plugin_failure(location: Location, subject: str, error: Exception) -> UsageError:
    """Describe an error in the user's code, with only their part of the traceback."""
    if isinstance(error, MstrainError):
        return location.error(f"{subject}: {error}")
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith((PACKAGE_FOLDER, "<frozen"))
    ]
    return location.error(f"{subject} failed\n{''.join(report.format()).rstrip()}")
