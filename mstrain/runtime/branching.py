"""What Python's control flow does when its condition is a traced tensor."""

from typing import Any

from mstrain.core import Tensor
from mstrain.core.dtypes import bool_
from mstrain.core.scope import user_line
from mstrain.errors import TraceError


def truth(value: Any) -> bool | Tensor:
    """Return `bool(value)`, as a tensor if it is not known yet."""
    if not isinstance(value, Tensor) or (value := value.value()).node is None:
        return bool(value)
    if value.size != 1:
        raise TraceError(
            f"{user_line()}: a condition must have one element, but its shape is {value.shape};"
            " reduce it with any() or all(), or choose element by element with ops.where"
        )
    return value.reshape(()).astype(bool_)
