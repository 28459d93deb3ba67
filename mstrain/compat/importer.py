"""Serve `import mindspore`, and every path below it, from the tables in `paths`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NoReturn

from mstrain.compat.paths import MODULES, NAMES
from mstrain.errors import UsageError

ROOT = "mindspore"


def as_mindspore() -> None:
    """From here on in this process, `import mindspore` gives mstrain's names."""
    if _real_one_is_imported():
        raise UsageError("MindSpore itself is already imported; call as_mindspore() before that")
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)


@contextmanager
def mindspore_on_demand() -> Iterator[None]:
    """If the block is the first to import `mindspore`, it and all later code get mstrain."""
    if _real_one_is_imported() or _Importer in sys.meta_path:
        yield
        return
    as_mindspore()
    try:
        yield
    finally:
        if ROOT not in sys.modules:
            sys.meta_path.remove(_Importer)


def _real_one_is_imported() -> bool:
    return getattr(sys.modules.get(ROOT), "__loader__", _Importer) is not _Importer


class _Importer:
    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == ROOT
        return ModuleSpec(name, cls, is_package=True) if is_ours else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__getattr__"] = cache(partial(_member, module.__name__))


def _home(path: str) -> ModuleType | None:
    """The module of mstrain that stands for this one."""
    while path not in MODULES:
        if (path := path.rpartition(".")[0]) == ROOT:
            return None
    return import_module(MODULES[path])


def _member(module: str, name: str) -> Any:
    path, home = f"{module}.{name}", _home(module)
    if path in MODULES:
        return import_module(path)
    if path in NAMES:
        return resolve_name(NAMES[path])
    if name == "__all__":
        return getattr(home, name, [each for each in dir(home) if not each.startswith("_")])
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    found = getattr(home, name, None)
    return _absent(path) if found is None or isinstance(found, ModuleType) else found


class Absent(type):
    """A name that mstrain lacks. It may be imported or derived from, and fails when it is used.

    Libraries import much that their networks never use, such as MindSpore's data sets.
    """

    path: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or name == "dtype":  # NumPy asks what it takes for a dtype
            raise AttributeError(name)
        return _absent(f"{cls.path}.{name}")

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"mstrain has no {cls.path}; docs/mindspore.md lists what it has and what it leaves out"
        )

    __bool__ = __float__ = __index__ = __iter__ = __call__

    def __repr__(cls) -> str:
        return f"{cls.path} (which mstrain lacks)"


@cache
def _absent(path: str) -> Absent:
    return Absent(path.rpartition(".")[2], (), {"path": path})
