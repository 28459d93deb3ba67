"""Named arrays in a file: safetensors, or MindSpore's `.ckpt` if the name has that suffix."""

from collections.abc import Mapping
from os.path import expanduser
from pathlib import Path

import numpy as np

from mstrain.core.dtypes import SUPPORTED, Array
from mstrain.errors import UsageError
from mstrain.interchange.mindspore_ckpt import Stored, read_ckpt, write_ckpt
from mstrain.system import hub
from mstrain.system.files import replacing

_TEXT_PREFIX = "text."
"""Marks the user's own strings among a safetensors file's metadata."""
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_BATCH_NORM_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def locate(source: str) -> Path:
    """Return the weights file for a path, a run's folder or a Hugging Face name."""
    if hub.is_hub_name(source):
        return hub.fetch(source)
    path = Path(expanduser(source))
    if path.is_dir():
        if not (path / hub.WEIGHTS_FILE).is_file():
            raise UsageError(
                f"{path} has no {hub.WEIGHTS_FILE}; for a run that has not finished,"
                " name a file in its `checkpoints` folder, and for one with folds, a fold's folder"
            )
        return path / hub.WEIGHTS_FILE
    if not path.is_file():
        raise UsageError(f"there is no file {path}; check the path")
    return path


def read(path: Path) -> Stored:
    """Read the file, renaming PyTorch's BatchNorm parameters to ours."""
    try:
        with path.open("rb") as file:
            pickled = file.read(4).startswith(_PICKLE_STARTS)
            stored = read_ckpt(file) if _is_ckpt(path) else _read_safetensors(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except UsageError as error:
        reason = "it is a pickle, which can run code; use safetensors" if pickled else error
        raise UsageError(f"cannot load {path}: {reason}") from None
    if not stored:
        raise UsageError(f"cannot load {path}: it holds no weights")
    return _renamed(stored)


def write(path: Path, stored: Mapping[str, Array | str], with_checksum: bool) -> None:
    from safetensors.numpy import save

    with replacing(path) as file:
        if _is_ckpt(path):
            write_ckpt(file, stored, with_checksum)
            return
        arrays = {name: each for name, each in stored.items() if not isinstance(each, str)}
        texts = {_TEXT_PREFIX + k: each for k, each in stored.items() if isinstance(each, str)}
        file.write(save(arrays, texts or None))


def _is_ckpt(path: Path) -> bool:
    return path.suffix.lower() == ".ckpt"


def _read_safetensors(path: Path) -> Stored:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np") as file:
            names, metadata = file.keys(), file.metadata() or {}
            stored: Stored = {name: np.asarray(file.get_tensor(name)) for name in names}
    except (SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"it is damaged or not a safetensors file ({error})") from None
    for name, array in stored.items():
        if not isinstance(array, str) and array.dtype not in SUPPORTED:
            raise UsageError(f"`{name}` has the type {array.dtype}, which mstrain does not have")
    texts = sorted(key for key in metadata if key.startswith(_TEXT_PREFIX))
    return stored | {key.removeprefix(_TEXT_PREFIX): metadata[key] for key in texts}


def _renamed(stored: Stored) -> Stored:
    renamed: Stored = {}
    for name, value in stored.items():
        cell, dot, own = name.rpartition(".")
        # A plugin's cell may have a `running_mean` too, but only PyTorch counts batches beside it.
        if f"{cell}{dot}num_batches_tracked" not in stored:
            renamed[name] = value
        elif own != "num_batches_tracked":
            renamed[cell + dot + _BATCH_NORM_NAMES.get(own, own)] = value
    return renamed
