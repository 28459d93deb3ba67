"""Train neural networks from a YAML file or from Python, with MindSpore's names."""

from importlib import import_module
from typing import Any

_MODULES = {
    "amp": "mstrain.amp",
    "context": "mstrain.runtime.context",
    "models": "mstrain.models",
    "nn": "mstrain.nn",
    "ops": "mstrain.ops",
    "tasks": "mstrain.tasks",
}
_MEMBERS = {
    "mstrain.compat": "as_mindspore",
    "mstrain.core": (
        "Parameter ParameterTuple Tensor register set_seed bfloat16 bool_ float16 float32 float64"
        " int8 int16 int32 int64 uint8 uint32"
    ),
    "mstrain.interchange": "load_checkpoint load_param_into_net save_checkpoint",
    "mstrain.ops": "constexpr get_grad grad jacfwd jacrev jit jvp value_and_grad vjp vmap",
    "mstrain.runtime.context": (
        "GRAPH_MODE PYNATIVE_MODE ParallelMode get_context set_context get_auto_parallel_context"
        " reset_auto_parallel_context set_auto_parallel_context"
    ),
    "mstrain.train.run": "run",
    "mstrain.inference.trained": "load_run",
}
_HOMES = {name: module for module, names in _MEMBERS.items() for name in names.split()}

__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `mstrain --help` does not wait for NumPy and LLVM."""
    if name not in __all__:
        raise AttributeError(f"module 'mstrain' has no attribute {name!r}")
    import_module(_MODULES["ops"])  # installs the back end, and more of Tensor's methods
    if name in _MODULES:
        value = import_module(_MODULES[name])
    else:
        value = getattr(import_module(_HOMES[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
