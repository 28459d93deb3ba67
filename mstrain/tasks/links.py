"""How a loss reads a network's outputs: as they are, or through a sigmoid or a softmax."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mstrain import nn, ops
from mstrain.core import Tensor
from mstrain.core.dtypes import Array

REGRESSION_LOSSES = nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss
_SMALLEST_SHARE = 1e-12


class Link(NamedTuple):
    apply: Callable[[Array], Array]
    invert: Callable[[Array], Array]
    traced: Callable[[Tensor], Tensor]


def softmax(logits: Array) -> Array:
    shares = np.nan_to_num(logits, posinf=1e300, neginf=-1e300)
    shares -= shares.max(-1, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(-1, keepdims=True)
    return shares


def log_sigmoid(logits: Array) -> Array:
    logarithms: Array = -np.logaddexp(0, -logits)
    return logarithms


def log_mean(shares: Sequence[Tensor]) -> Tensor:
    mean = sum(shares[1:], shares[0]) / len(shares)
    return ops.maximum(mean, float(np.finfo(np.float32).tiny)).log()


def _log(shares: Array) -> Array:
    logarithms: Array = np.log(np.maximum(shares, _SMALLEST_SHARE))
    return logarithms


IDENTITY = Link(np.asarray, np.asarray, lambda x: x)
SIGMOID = Link(lambda x: np.exp(log_sigmoid(x)), lambda p: _log(p) - _log(1 - p), Tensor.sigmoid)
SOFTMAX = Link(softmax, _log, ops.softmax)


def link_of(loss: nn.Cell | None, unknown: Link = IDENTITY) -> Link:
    """`unknown` is for a plugin's loss, which does not say."""
    if isinstance(loss, nn.BCEWithLogitsLoss):
        return SIGMOID
    if isinstance(loss, nn.CrossEntropyLoss | nn.SoftmaxCrossEntropyWithLogits):
        return SOFTMAX
    return IDENTITY if isinstance(loss, REGRESSION_LOSSES) else unknown
