"""One class for each sample, or for each of its positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mstrain import nn, ops
from mstrain.core import Tensor, register
from mstrain.core.dtypes import FLOATS, Array, float64
from mstrain.core.shapes import Shape, Spec
from mstrain.data import Split
from mstrain.data.columns import chunks
from mstrain.data.fields import squeezed
from mstrain.data.preprocessing import Preprocessing
from mstrain.errors import ShapeError, UsageError
from mstrain.ops.losses import class_axis
from mstrain.tasks.base import Task, as_columns
from mstrain.tasks.links import IDENTITY, SIGMOID, SOFTMAX, link_of, log_mean, log_sigmoid, softmax


@register("classification")
class Classification(Task):
    """One of several classes for each sample."""

    labels = "classes"
    default_loss = "CrossEntropyLoss"
    metrics: tuple[str, ...] = "accuracy", "balanced_accuracy", "f1", "auc"

    def __init__(self, data: Preprocessing) -> None:
        super().__init__(data)
        if data.classes is None:
            raise UsageError(
                f"it needs class labels, but the data's labels are {self.target.dtype} values"
            )
        self.classes = data.classes
        if self.classes == 2 and "auc" in self.metrics:
            self.metrics += ("average_precision",)

    def attach(self, network: nn.Cell, loss: nn.Cell | None, output: Spec) -> None:
        super().attach(network, loss, output)
        self.link, labels = link_of(loss, SOFTMAX), self.target.spec(output.shape[0]).shape
        self._has_softmax = any(isinstance(x, nn.Softmax) for _, x in network.cells_and_names())
        self._axis: int | None = None  # stays so for one output that tells two classes apart
        if self.classes != 2 or squeezed(output.shape[1:]) != squeezed(labels[1:]):
            self._axis = axis_of_classes(loss, output.shape, labels, self.usual_axis)
            if self._axis is None:
                raise self.mismatch(f"{self.classes} outputs at each position")
        outputs = 2 if self._axis is None else output.shape[self._axis]
        if outputs < self.classes:
            raise self.mismatch(f"{self.classes} outputs at each position")
        self._names = self.data.names_of_classes(outputs)

    def class_names(self) -> list[str]:
        return self._names

    @staticmethod
    def loss_targets(targets: Tensor, output: Tensor, classes: int | None) -> Tensor:
        """One-hot rows or, for one logit, 0 and 1. After mixing, classes come as probabilities."""
        assert classes is not None
        if targets.dtype in FLOATS:
            is_binary = classes == 2 and output.size == len(targets)
            return targets[:, 1].reshape(output.shape) if is_binary else targets
        if classes == 2 and output.size == targets.size:
            return Task.loss_targets(targets, output, classes)
        rows = ops.one_hot(targets, classes)
        channels_first = rows.permute(0, -1, *range(1, targets.ndim))
        return channels_first if rows.shape != output.shape == channels_first.shape else rows

    def predict(self, output: Array) -> Array:
        winners: Array = self._scores(output).argmax(-1)
        return winners

    def probabilities(self, output: Array) -> Array:
        """The scores as the loss reads them, summing to 1 along the last axis."""
        scores = self._scores(output).astype(float64)
        if self.link is IDENTITY:
            shares = np.maximum(scores, np.finfo(np.float32).tiny)
        elif self.link is SIGMOID and self._axis is not None:
            return softmax(log_sigmoid(scores))
        elif self._has_softmax:
            summing = np.isclose(scores.sum(-1, keepdims=True), 1, atol=0.02)
            are_shares = summing & (scores >= 0).all(-1, keepdims=True)
            shares = np.where(are_shares, scores, softmax(scores))
        else:
            return softmax(scores)
        return np.asarray(shares / shares.sum(-1, keepdims=True))

    def decoded(self, predicted: Array) -> Array:
        return self.class_labels[predicted]

    @cached_property
    def class_labels(self) -> Array:
        """Each class's name, or its number if all names are whole numbers."""
        names = self._names
        are_numbers = all(len(x) < 19 and x.removeprefix("-").isdecimal() for x in names)
        if are_numbers and [str(int(name)) for name in names] == names:
            return np.array([int(name) for name in names])
        return np.array(names, object)

    def columns(self, output: Array) -> dict[str, Array]:
        chosen = as_columns(self.answers(output))
        if len(chosen) > 1:
            return chosen
        shares = self.answer_probabilities(output).reshape(len(output), -1).T.astype(np.float32)
        return chosen | {f"p_{name}": each for name, each in zip(self._names, shares, strict=True)}

    def blend(self, tasks: Sequence[Task], outputs: Sequence[Tensor]) -> Tensor:
        if self.link is SOFTMAX and self._axis is not None and not self._has_softmax:
            return log_mean([ops.softmax(each, self._axis) for each in outputs])
        return super().blend(tasks, outputs)

    def export_head(self, output: Tensor) -> Tensor:
        return output

    def export_port(self) -> tuple[str, str]:
        name = "scores" if self.link is IDENTITY else "logits"
        return name, "for the `class_names` in the metadata"

    def class_counts(self, split: Split) -> Array:
        assert split.labels is not None
        counts = np.zeros(self.classes, np.int64)
        for labels in (split.labels[chunk] for chunk in chunks(split.labels)):
            counts += np.bincount(labels[self.counted(labels)].reshape(-1), minlength=self.classes)
        return counts

    def baseline(self, train: Split) -> Array:
        counts = self.class_counts(train)
        shares = np.zeros(len(self._names))
        shares[: self.classes] = counts / max(1, counts.sum())
        if self._axis is None:
            link = IDENTITY if self.link is IDENTITY else SIGMOID
            return np.broadcast_to(link.invert(shares[1]), self.output.shape)
        shape = [-1 if axis == self._axis else 1 for axis in range(1, len(self.output.shape) + 1)]
        return np.broadcast_to(self.link.invert(shares).reshape(shape), self.output.shape)

    def _scores(self, output: Array) -> Array:
        """For each label, one number a class, the largest of which wins."""
        if self._axis is not None:
            return np.moveaxis(output, self._axis, -1)
        positive = output.reshape(len(output), *self.target.shape).astype(float64)
        negative = 1 - positive if self.link is IDENTITY else np.zeros_like(positive)
        return np.stack([negative, positive], axis=-1)


def axis_of_classes(
    loss: nn.Cell | None, logits: Shape, labels: Shape, usual: int | None = None
) -> int | None:
    """Return the axis of the logits that holds one for each class, if there is one."""
    if logits == labels:
        return None
    try:
        axis: int = getattr(loss, "class_axis", class_axis)(logits, labels)
    except ShapeError:
        if usual is None:
            return None
        return axis_of_classes(nn.CrossEntropyLoss(axis=usual), logits, labels)
    return axis
