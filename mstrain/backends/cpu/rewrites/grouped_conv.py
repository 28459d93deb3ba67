"""Convolve narrow groups several at a time, so that their channels fill a vector.

Their weights go on the diagonal of a wider one. Its zeros take lanes that would be idle.
"""

from __future__ import annotations

from typing import NamedTuple

from mstrain.core import primitives as p
from mstrain.core.dtypes import int32
from mstrain.core.primitives import Geometry
from mstrain.core.shapes import Shape, ceil_div, with_size
from mstrain.core.tensor import Tensor


class JoinedGroups(NamedTuple):
    members: int
    """How many groups are joined into one. The last joined group is padded with empty ones."""
    outputs: int
    """The output channels of one original group."""
    weight: Shape
    """The weight's shape before joining."""
    geometry: Geometry
    """The geometry after joining."""

    @staticmethod
    def of(weight: Shape, geometry: Geometry, lanes: int) -> JoinedGroups | None:
        """Return None for wide groups, and for groups of one channel, which need no matmul."""
        if geometry.direct:  # a zero weight times another group's NaN or infinity would be NaN
            return None
        outputs = weight[0] // geometry.groups
        widest = max(outputs, weight[1])
        if widest == 1 or (members := min(geometry.groups, lanes // widest)) < 2:
            return None
        joined = geometry._replace(groups=ceil_div(geometry.groups, members))
        return JoinedGroups(members, outputs, weight, joined)

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        x = self._filled(x, 1, self.weight[1])
        return p.conv(x, self._spread(weight), geometry=self.geometry)[:, : len(weight)]

    def input_grad(self, y: Tensor, weight: Tensor, shape: Shape) -> Tensor:
        y, wide = self._filled(y, 1, self.outputs), with_size(shape, 1, self._all * self.weight[1])
        x = p.conv_input_grad(y, self._spread(weight), geometry=self.geometry, shape=wide)
        return x[:, : shape[1]]

    def weight_grad(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = self._filled(x, 1, self.weight[1]), self._filled(y, 1, self.outputs)
        wide = p.conv_weight_grad(x, y, geometry=self.geometry, shape=self._wide_shape)
        taps = self._diagonal(wide, self.members).sum(3)
        return taps.reshape(-1, *self.weight[1:])[: self.weight[0]]

    @property
    def _all(self) -> int:
        return self.members * self.geometry.groups

    @property
    def _wide_shape(self) -> Shape:
        return self._all * self.outputs, self.members * self.weight[1], *self.weight[2:]

    def _filled(self, x: Tensor, axis: int, per_member: int) -> Tensor:
        return p.pad.along(x, axis, 0, self._all * per_member - x.shape[axis])

    def _spread(self, weight: Tensor) -> Tensor:
        return self._diagonal(self._filled(weight, 0, self.outputs), 1).reshape(self._wide_shape)

    def _diagonal(self, weight: Tensor, sources: int) -> Tensor:
        """As (group, member, output, member read, input, taps...), zero where members differ."""
        blocks = weight.reshape(-1, self.members, self.outputs, sources, *self.weight[1:])
        member = p.iota(size=self.members, dtype=int32)
        return p.where(member.reshape(-1, 1, 1, 1, 1, 1) == member.reshape(-1, 1, 1, 1), blocks, 0)
