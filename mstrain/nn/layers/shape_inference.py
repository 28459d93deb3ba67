"""Reading a layer's sizes from its input, for `Cell.infer_arguments`."""

from mstrain.core.shapes import Spec
from mstrain.errors import ShapeError


def size_along(axis: int, layer: type, spec: Spec) -> int:
    """The size of an axis other than the batch."""
    if len(spec.shape) < 2:
        raise ShapeError(
            f"{layer.__name__} takes a batch of samples that have at least one axis,"
            f" not a tensor of shape {spec.shape}"
        )
    return spec.shape[axis]
