"""Give Tensor the methods that are functions of `ops`, which `core` cannot import."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mstrain import ops
from mstrain.core import Tensor, bool_, float16, float32, float64, int32, int64
from mstrain.core.dtypes import FLOATS
from mstrain.errors import UsageError

SAME_AS_FUNCTIONS = """
    add amax amin argsort atan atan2 bitwise_and bitwise_or bitwise_xor bmm ceil chunk cosh cumprod
    diag diagonal div divide eq equal erf erfc expm1 flip floor floor_divide gather_elements
    gather_nd ge greater greater_equal gt index_select isclose isfinite isinf isnan le lerp less
    less_equal log10 log1p log2 log_softmax logaddexp logical_and logical_not logical_or logsumexp
    lt masked_select maximum minimum mm movedim mul multiply nan_to_num narrow ne neg negative
    nonzero norm not_equal outer prod reciprocal remainder repeat_interleave roll round rsqrt
    scatter sign sinh softmax sort split sub subtract tan tensor_split topk tril triu trunc unbind
"""


def _cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    x = Tensor(x, dtype)
    return ops.cumsum(x.flatten(), 0) if axis is None else ops.cumsum(x, axis)


def _repeat(x: Tensor, *repeats: Any, axis: int | None = None) -> Tensor:
    """Tile, as today's MindSpore does. With `axis`, repeat each element, as it used to."""
    if axis is not None:
        return ops.repeat_interleave(x, repeats[0], axis)
    if len(counts := _listed(repeats)) < x.ndim:
        raise UsageError(f"repeat takes a count for each axis of {x.shape}; or name an `axis=`")
    return ops.tile(x, counts)


def _taking_dim(method: Callable[..., Any], keep: str) -> Callable[..., Any]:
    respelled = {"dim": "axis", "keepdim": keep or "keepdim"}

    @wraps(method)
    def either(*args: Any, **named: Any) -> Any:
        if named:
            named = {respelled.get(key, key): value for key, value in named.items()}
        return method(*args, **named)

    return either


def _spread(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With PyTorch's keywords, `var` and `std` divide by one less than the count."""

    def of_sample(x: Tensor, dim: Any = None, correction: int = 1, keepdim: bool = False) -> Tensor:
        return method(x, dim, correction, keepdim)

    return _by_keywords(method, of_sample, "dim", "correction", "keepdim")


def _extreme(method: Callable[..., Tensor], pair: Callable[..., Any]) -> Callable[..., Any]:
    """With PyTorch's keywords, `max` and `min` also return the positions."""
    return _by_keywords(
        method, lambda x, dim, keepdim=False: pair(x, dim, keepdim), "dim", "keepdim"
    )


def _by_keywords(
    usual: Callable[..., Any], other: Callable[..., Any], *keys: str
) -> Callable[..., Any]:
    @wraps(usual)
    def either(*args: Any, **named: Any) -> Any:
        return (usual if named.keys().isdisjoint(keys) else other)(*args, **named)

    return either


def _gather(x: Tensor, *args: Any, **named: Any) -> Tensor:
    """`gather(indices, axis)` takes slices, and `gather(dim, index)` single elements."""
    by_element = "index" in named or (len(args) == 2 and isinstance(args[1], Tensor))
    function: Callable[..., Tensor] = ops.gather_elements if by_element else ops.gather
    return function(x, *args, **named)


def _listed(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _new(value: int) -> Any:
    return lambda x, size, dtype=None: ops.full(
        size, value, dtype=x.dtype if dtype is None else dtype
    )


METHODS: dict[str, Any] = {
    **{name: getattr(ops, name) for name in SAME_AS_FUNCTIONS.split()},
    "bool": lambda x: x.astype(bool_),
    "clone": Tensor.copy,
    "contiguous": lambda x: x.value(),
    "cumsum": _cumsum,
    "detach": ops.stop_gradient,
    "dim": ops.rank,
    "double": lambda x: x.astype(float64),
    "expand": lambda x, *size: x.broadcast_to(_listed(size)),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "float": lambda x: x.astype(float32),
    "from_numpy": staticmethod(Tensor),
    "gather": _gather,
    "half": lambda x: x.astype(float16),
    "init_data": lambda x: x,
    "int": lambda x: x.astype(int32),
    "is_floating_point": lambda x: x.dtype in FLOATS,
    "itemsize": property(lambda x: x.dtype.itemsize),
    "long": lambda x: x.astype(int64),
    "max": _extreme(Tensor.max, ops.max),
    "min": _extreme(Tensor.min, ops.min),
    "mT": property(lambda x: x.swapaxes(-1, -2)),
    "nbytes": property(lambda x: x.size * x.dtype.itemsize),
    "new_ones": _new(1),
    "new_zeros": _new(0),
    "numel": ops.size,
    "numpy": lambda x: x.asnumpy(),
    "ravel": lambda x: x.flatten(),
    "repeat": _repeat,
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "std": _spread(Tensor.std),
    "t": lambda x: ops.transpose(x, (1, 0)) if x.ndim > 1 else x.value(),
    "tile": lambda x, *dims: ops.tile(x, _listed(dims)),
    "type_as": lambda x, other: x.astype(other.dtype),
    "var": _spread(Tensor.var),
    "view_as": lambda x, other: x.reshape(other.shape),
}

WITH_DIM = {
    **dict.fromkeys(["argmax", "argmin", "sum"], "keepdims"),
    **dict.fromkeys(["all", "any", "mean", "prod"], "keep_dims"),
    **dict.fromkeys(["argsort", "chunk", "cumsum", "log_softmax", "repeat_interleave"], ""),
    **dict.fromkeys(["scatter", "softmax", "sort", "split", "squeeze"], ""),
}
"""The methods that also take PyTorch's `dim` and `keepdim`, with their own word for the latter."""

for name, keep in WITH_DIM.items():
    METHODS[name] = _taking_dim(METHODS.get(name) or getattr(Tensor, name), keep)
for name, method in METHODS.items():
    setattr(Tensor, name, method)
