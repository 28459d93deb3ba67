"""Saving and loading parameters from Python, with MindSpore's names and arguments."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, Literal, TypeAlias

from mstrain import nn
from mstrain.core import Parameter, Tensor
from mstrain.core.dtypes import Array
from mstrain.errors import UsageError
from mstrain.interchange import storage
from mstrain.interchange.matching import Match, is_training_state, listed, match
from mstrain.interchange.mindspore_ckpt import Stored
from mstrain.ops.arguments import choice

Format: TypeAlias = Literal["ckpt", "safetensors"]
Prefixes: TypeAlias = str | Sequence[str] | None

_log = logging.getLogger(__name__)


def save_checkpoint(
    save_obj: nn.Cell | Mapping[str, Any] | Sequence[Parameter | Mapping[str, Any]],
    ckpt_file_name: str | PathLike[str],
    integrated_save: bool = True,
    async_save: bool | str = False,
    append_dict: Mapping[str, Any] | None = None,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    format: Format = "ckpt",
) -> None:
    """Save a cell, a mapping, or a list of parameters or of `{"name": ..., "data": ...}`.

    A name that ends in `.safetensors` or `.ckpt` decides the format; any other gets `format` as
    its suffix. `append_dict` adds numbers, strings or tensors. The file is whole on return,
    whatever `async_save` says, and an earlier one is intact until then.
    """
    _refuse_encryption(enc_key)
    path = Path(expanduser(ckpt_file_name))
    if path.suffix.lower() not in (".ckpt", ".safetensors") and not path.is_dir():
        path = path.with_name(f"{path.name}.{choice('format', format, Format)}")
    chosen = [pair for pair in _named(save_obj) if choice_func is None or choice_func(pair[0])]
    stored: Stored = {}
    for name, value in [*chosen, *(append_dict or {}).items()]:
        if name in stored:
            raise UsageError(f"two values are named {name!r}; rename one")
        stored[name] = value if isinstance(value, str) else _array(value)
    storage.write(path, stored, crc_check)


def load_checkpoint(
    ckpt_file_name: str | PathLike[str],
    net: nn.Cell | None = None,
    strict_load: bool = False,
    filter_prefix: Prefixes = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes = None,
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    remove_redundancy: bool = False,
    format: Format = "ckpt",
) -> dict[str, Parameter | str]:
    """Return the parameters in a file, a run's folder or a Hugging Face model, by name.

    Only names are kept that start with `specify_prefix`, do not start with `filter_prefix` and
    pass `choice_func`. With `net` they are also loaded into it, and unless some were filtered
    out, it must find all its weights. A checksum in the file is always verified.
    """
    _refuse_encryption(dec_key)
    source = fspath(ckpt_file_name)
    stored = storage.read(storage.locate(source))
    loaded: dict[str, Parameter | str] = {
        name: value if isinstance(value, str) else Parameter(Tensor.wrap(value), name)
        for name, value in stored.items()
        if (specify_prefix is None or _starts(name, specify_prefix))
        and not (filter_prefix and _starts(name, filter_prefix))
        and (choice_func is None or choice_func(name))
    }
    if not loaded:
        raise UsageError(f"the filters leave nothing of {source}, which has {listed(stored)}")
    if net is not None:
        found = _match(net, loaded, strict_load)
        lacking = [name for name in found.missing if not is_training_state(name)]
        if lacking and len(loaded) == len(stored):
            raise UsageError(
                f"{source} lacks {listed(lacking)}; to load only what it has,"
                " use load_param_into_net(net, load_checkpoint(file))"
            )
        _load(found)
    return loaded


def load_param_into_net(
    net: nn.Cell,
    parameter_dict: Mapping[str, Any],
    strict_load: bool = False,
    remove_redundancy: bool = False,
) -> tuple[list[str], list[str]]:
    """Load the parameters by name. Returns the net's names not loaded, and the dict's not used.

    Unless `strict_load`, the names may differ by a prefix, floats may differ in width, and a head
    for another number of classes keeps its values. Any other shape or dtype that differs raises,
    and then the net is unchanged.
    """
    found = _match(net, parameter_dict, strict_load)
    _load(found)
    unused = [name for name in parameter_dict if name not in found.loaded]
    return [*found.missing, *found.reset], unused


def _match(net: nn.Cell, named: Mapping[str, Any], strict: bool) -> Match:
    if not isinstance(net, nn.Cell) or not isinstance(named, Mapping):
        raise UsageError("parameters load into a Cell, from a dict such as load_checkpoint returns")
    arrays = {name: _array(value) for name, value in named.items() if not isinstance(value, str)}
    found = match(net, arrays, strict)
    if found.missing and not (found.values or found.reset):
        raise UsageError(
            f"no name matches: the net has {listed(found.missing)}, and the dict {listed(named)}"
        )
    return found


def _load(found: Match) -> None:
    found.assign()
    for note in found.notes:
        _log.warning(note)
    if found.missing:
        _log.warning("not loaded, as no value is stored: %s", listed(found.missing))


def _named(save_obj: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(save_obj, nn.Cell):
        return save_obj.parameters_dict().items()
    if isinstance(save_obj, Mapping):
        return save_obj.items()
    try:
        return [
            (item.name, item) if isinstance(item, Parameter) else (item["name"], item["data"])
            for item in save_obj
        ]
    except (KeyError, TypeError):
        raise UsageError(
            "save_checkpoint takes a Cell, a dict, or a list of parameters"
            ' or of {"name": ..., "data": ...}, and then the file\'s name'
        ) from None


def _array(value: Any) -> Array:
    return (value if isinstance(value, Tensor) else Tensor(value)).asnumpy()


def _starts(name: str, prefixes: str | Sequence[str]) -> bool:
    return name.startswith(prefixes if isinstance(prefixes, str) else tuple(prefixes))


def _refuse_encryption(key: bytes | None) -> None:
    if key is not None:
        raise UsageError("mstrain neither writes nor reads encrypted checkpoints; give no key")
