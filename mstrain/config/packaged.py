"""The configs that come with mstrain."""

from os.path import relpath
from pathlib import Path

from mstrain.config.merging import extension_chain
from mstrain.config.parsing import parse_file
from mstrain.config.suggestions import advice
from mstrain.errors import UsageError

_PACKAGE = Path(__file__).parents[1]


def packaged_configs() -> dict[str, Path]:
    """Return the file of each small experiment, by name."""
    return _packaged("configs")


def packaged_files() -> dict[str, Path]:
    """Return the files that `init` can write: the small experiments and the recipes."""
    return packaged_configs() | _packaged("recipes")


def _packaged(name: str) -> dict[str, Path]:
    """Find a folder's configs, which are inside the package in a wheel and beside it in a clone."""
    folder = _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def headline(path: Path) -> str:
    """Return a packaged config's description, which is the comment on its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def write_packaged(name: str, folder: Path) -> list[Path]:
    """Copy a config, what it extends and its plugins into a folder, overwriting no edited file."""
    configs = packaged_files()
    if (config := configs.get(name.lower().removesuffix(".yaml"))) is None:
        hint = advice(name, configs) or "; `mstrain list config` shows them all"
        raise UsageError(f"no packaged config is called `{name}`{hint}")
    chain = list(extension_chain(parse_file(config)))
    plugins = [item for each in chain if (key := each.get("plugins")) for item in key.items()]
    sources = [*(Path(each.location.source) for each in chain), *(each.path() for each in plugins)]
    contents = {folder / relpath(path, config.parent): path.read_bytes() for path in sources}
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise UsageError(f"{target} exists and differs from the packaged one; move it first")
    for target, content in contents.items():
        target.write_bytes(content)
    return list(contents)
