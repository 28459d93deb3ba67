"""Convolutions and awkward products, rewritten as what the CPU has fast kernels for.

Labels: n batch, g group, c input channel, o output channel, h and w pixel, r and s tap.
A product's result lies in memory as its equation reads, so channels come last.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from mstrain.backends.cpu import pairs, winograd
from mstrain.backends.cpu.machine import Machine
from mstrain.backends.cpu.moments import sum_of_deviations
from mstrain.compiler.rewriting import Rule
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import FLOATS, HALVES, float32
from mstrain.core.primitives import Equation, Geometry
from mstrain.core.shapes import Shape, ceil_div, with_size
from mstrain.core.tensor import Tensor

FOLDING = 8
"""What adding a vector of a window to its pixel costs, in multiply-adds."""


def decomposed(primitive: Primitive, machine: Machine) -> Rule | None:
    passes: dict[Primitive, Rule] = {
        p.conv: conv,
        p.conv_input_grad: conv_input_grad,
        p.conv_weight_grad: conv_weight_grad,
    }
    if primitive in passes:
        return partial(_widened, primitive, partial(passes[primitive], machine))
    if primitive is p.contract:
        return partial(_product, machine)
    return sum_of_deviations if primitive is p.reduce_sum else None


def _widened(primitive: Primitive, rule: Rule, *inputs: Tensor, **params: Any) -> Tensor | None:
    """Halves are multiplied and summed in float32, so only the result can overflow."""
    if inputs[0].dtype not in HALVES:
        return rule(*inputs, **params)
    return primitive(*(x.astype(float32) for x in inputs), **params).astype(inputs[0].dtype)


def _product(machine: Machine, left: Tensor, right: Tensor, *, equation: str) -> Tensor | None:
    if (paired := pairs.contract(machine, left, right, equation=equation)) is not None:
        return paired
    return _widened(p.contract, contract, left, right, equation=equation)


def conv(machine: Machine, x: Tensor, weight: Tensor, *, geometry: Geometry) -> Tensor:
    if schemes := winograd.schemes_for(x.shape, weight.shape, geometry, False, machine, x.dtype):
        return winograd.convolve(x, weight, schemes, geometry.output_shape(x.shape, weight.shape))
    windows, filters = _windows(x, weight.shape, geometry), _grouped(weight, 0, geometry)
    return _as_image(p.contract(windows, filters, equation="ngchwrs,gocrs->nhwgo"))


def conv_weight_grad(
    machine: Machine, x: Tensor, y: Tensor, *, geometry: Geometry, shape: Shape
) -> Tensor:
    if schemes := winograd.schemes_for(x.shape, shape, geometry, True, machine, x.dtype):
        return winograd.weight_grad(x, y, schemes)
    windows, outputs = _windows(x, shape, geometry), _grouped(y, 1, geometry)
    taps = p.contract(windows, outputs, equation="ngchwrs,ngohw->rscgo")
    return taps.flatten(start_dim=3).transpose(3, 2, 0, 1)


def conv_input_grad(
    machine: Machine, y: Tensor, weight: Tensor, *, geometry: Geometry, shape: Shape
) -> Tensor:
    if schemes := winograd.schemes_for(shape, weight.shape, geometry, True, machine, y.dtype):
        return winograd.convolve_back(y, weight, schemes, shape)
    filters = _grouped(weight, 0, geometry)
    if not _folds_windows(shape, y.shape, weight.shape, geometry, machine.lanes(y.dtype)):
        # A convolution of the padded output with the flipped weight.
        top, left = (
            ((size - 1) * dilation - before, (size - 1) * dilation - after)
            for size, dilation, (before, after) in zip(
                weight.shape[2:], geometry.dilation, geometry.padding, strict=True
            )
        )
        windows = _windows(y, weight.shape, geometry._replace(padding=(top, left)))
        flipped = filters[..., ::-1, ::-1]
        return _as_image(p.contract(windows, flipped, equation="ngohwrs,gocrs->nhwgc"))
    x = p.contract(_grouped(y, 1, geometry), filters, equation="ngohw,gocrs->nhwrsgc")
    x = x.flatten(start_dim=5).transpose(0, 5, 1, 2, 3, 4)
    for axis in 3, 2:
        stride, dilation = geometry.stride[axis - 2], geometry.dilation[axis - 2]
        x = p.fold(
            x, axis=axis, size=geometry.padded(shape)[axis], stride=stride, dilation=dilation
        )
    return p.pad.around(x, *((-before, -after) for before, after in geometry.padding))


def _folds_windows(
    image: Shape, output: Shape, weight: Shape, geometry: Geometry, lanes: int
) -> bool:
    """Whether to make the input's gradient window by window, and then add those up.

    A convolution would multiply mostly zeros under a stride, and with few channels most of its
    lanes would be empty.
    """
    outputs, channels, *taps = weight
    loads = prod(image[2:]) * prod(taps) * ceil_div(channels, lanes)
    windows = prod(output[2:]) * ceil_div(prod(weight[1:]), lanes) * outputs
    is_cheaper = geometry.groups == 1 and windows + FOLDING * loads < outputs * loads
    return geometry.stride != (1, 1) or is_cheaper


def contract(left: Tensor, right: Tensor, *, equation: str) -> Tensor | None:
    labels = Equation.parse(equation)
    sizes = labels.sizes(left.shape, right.shape)
    counts = [prod(sizes[n] for n in part) for part in (labels.rows, labels.columns, labels.summed)]
    if left.dtype not in FLOATS or 1 in counts or labels.innermost(sizes) in labels.batch:
        return _multiply_and_sum(left, right, labels, sizes)
    return None


def _multiply_and_sum(
    left: Tensor, right: Tensor, labels: Equation, sizes: dict[str, int]
) -> Tensor:
    """For products in which no value is used by a whole tile, such as depthwise convolution."""
    order, shape = labels.result + labels.summed, [sizes[label] for label in labels.result]

    def arranged(x: Tensor, own: str) -> Tensor:
        x = x.transpose([own.index(label) for label in order if label in own])
        return x.reshape([sizes[label] if label in own else 1 for label in order])

    terms = arranged(left, labels.left) * arranged(right, labels.right)
    return p.sum_to(terms, (*shape, *[1] * len(labels.summed))).reshape(shape)


def _windows(x: Tensor, weight: Shape, geometry: Geometry) -> Tensor:
    x = p.pad.around(x, *geometry.padding)
    for axis in 2, 3:
        stride, dilation = geometry.stride[axis - 2], geometry.dilation[axis - 2]
        x = p.unfold(x, axis=axis, window=weight[axis], stride=stride, dilation=dilation)
    return _grouped(x, 1, geometry)


def _grouped(x: Tensor, axis: int, geometry: Geometry) -> Tensor:
    return x.reshape(with_size(x.shape, axis, geometry.groups, -1))


def _as_image(x: Tensor) -> Tensor:
    return x.flatten(start_dim=3).transpose(0, 3, 1, 2)
