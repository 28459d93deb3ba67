"""Matrix products and convolutions, in ONNX's operators."""

from string import ascii_lowercase
from typing import Any

from mstrain.core.primitives import Equation, Geometry
from mstrain.interchange.onnx.arithmetic import Rule, wrapping
from mstrain.interchange.onnx.symbolic_batch import Sizes, fixed
from mstrain.interchange.onnx.writer import Value, Writer


def _contract(emit: Writer, left: Value, right: Value, *, equation: str) -> str:
    labels = Equation.parse(equation)
    batch, rows, columns, summed = labels.batch, labels.rows, labels.columns, labels.summed
    # Every runtime has a fast MatMul, and not all have Einsum.
    if len(summed) == len(columns) == 1 and rows:

        def ordered(name: str, found: str, wanted: str) -> str:
            return emit.transpose(name, [found.index(label) for label in wanted])

        first = ordered(left.name, labels.left, batch + rows + summed)
        second = ordered(right.name, labels.right, batch + summed + columns)
        if batch and len(rows) > 1:  # the second factor is repeated along all rows but the last
            second = emit("Unsqueeze", second, list(range(len(batch), len(batch + rows) - 1)))
        return ordered(emit("MatMul", first, second), batch + rows + columns, labels.result)
    used = "".join(dict.fromkeys("".join(labels)))
    lower_case = equation.translate(str.maketrans(used, ascii_lowercase[: len(used)]))
    return emit("Einsum", left.name, right.name, equation=lower_case)


def _attributes(geometry: Geometry) -> dict[str, Any]:
    (top, bottom), (left, right) = geometry.padding
    return {
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "pads": [top, left, bottom, right],
        "group": geometry.groups,
    }


def _conv(emit: Writer, x: Value, weight: Value, *, geometry: Geometry) -> str:
    kernel = [fixed(size) for size in weight.shape[2:]]
    return emit("Conv", x.name, weight.name, kernel_shape=kernel, **_attributes(geometry))


def _conv_input_grad(
    emit: Writer, y: Value, weight: Value, *, geometry: Geometry, shape: Sizes
) -> str:
    starts, surplus = [before for before, _ in geometry.padding], []
    for axis, (stride, dilation) in enumerate(zip(geometry.stride, geometry.dilation, strict=True)):
        count, window, size = (fixed(each[axis + 2]) for each in (y.shape, weight.shape, shape))
        reached = (count - 1) * stride + (window - 1) * dilation + 1
        surplus.append(reached - starts[axis] - size)
    attributes = _attributes(geometry) | {
        "pads": [*starts, *(max(each, 0) for each in surplus)],
        "output_padding": [max(-each, 0) for each in surplus],
    }
    return emit("ConvTranspose", y.name, weight.name, **attributes)


def _conv_weight_grad(emit: Writer, x: Value, y: Value, *, geometry: Geometry, shape: Sizes) -> str:
    """A convolution of x with y, in which samples take the part of channels."""
    channels, image, swapped = shape[1], x.shape[2:], (1, 0, 2, 3)
    grouped = emit.reshape(x.name, [x.shape[0], geometry.groups, channels, *image])
    images = emit("Reshape", emit.transpose(grouped, (2, 1, 0, 3, 4)), [channels, -1, *image])
    turned = geometry._replace(stride=geometry.dilation, dilation=geometry.stride)
    sums = emit("Conv", images, emit.transpose(y.name, swapped), **_attributes(turned))
    return emit.transpose(emit("Slice", sums, [0, 0], shape[2:], [2, 3]), swapped)


RULES: dict[str, Rule] = {
    "contract": wrapping(_contract),
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
}
