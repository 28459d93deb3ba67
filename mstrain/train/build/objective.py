"""From a batch as the data source gives it to one number."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from mstrain import amp, nn, ops
from mstrain.config import Config
from mstrain.config.network import CellSpec, LossSpec
from mstrain.core import Tensor, float32
from mstrain.core.dtypes import FLOATS, widened
from mstrain.core.shapes import Shape, Spec
from mstrain.data import normalization
from mstrain.errors import ShapeError, UsageError
from mstrain.nn.losses import share_of
from mstrain.ops.losses import class_axis
from mstrain.runs.data_info import DataInfo
from mstrain.train.build.network import apply_strategy, build_network
from mstrain.train.build.sequential import as_tensors
from mstrain.train.build.shape_inference import probe, shapes_in_words

CLASS_LOSSES = nn.SoftmaxCrossEntropyWithLogits, nn.BCEWithLogitsLoss
REGRESSION_LOSSES = nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss


class Preparation(nn.Cell):
    """Scales and normalizes the inputs. Inside the step, this fuses with their first use."""

    def __init__(self, data: DataInfo) -> None:
        super().__init__()
        self.full_scale = data.full_scale
        moments = normalization(data.fitted)
        self.moments = None if moments is None else tuple(map(Tensor, moments))

    def construct(self, inputs: Tensor, *labels: Tensor) -> tuple[Tensor, ...]:
        if self.full_scale is not None:
            inputs = inputs.astype(float32) / self.full_scale
        if self.moments is not None:
            mean, std = self.moments
            inputs = (inputs - mean) / std
        return inputs, *labels


class Predictor(nn.Cell):
    """The network's outputs for raw inputs, in at least float32."""

    def __init__(self, preparation: Preparation, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.preparation, self.network = preparation, network

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = as_tensors(self.network(*self.preparation(*inputs)))
        return tuple(each.astype(widened(each.dtype)) for each in outputs)


class Criterion(nn.Cell):
    """The mean loss of the outputs and then the labels, which it puts in the form the loss takes.

    A built-in loss that takes no class numbers gets them as one-hot rows or, for one logit, as a
    column of 0 and 1. A plugin's loss gets the labels as they are. After mixup or cutmix, classes
    come as probabilities.
    """

    def __init__(self, loss: nn.Cell, data: DataInfo, outputs_per_sample: int | None) -> None:
        """The count is None if an output is about the whole batch, as a penalty is."""
        super().__init__()
        self.loss, self.classes, self.outputs_per_sample = loss, data.classes, outputs_per_sample
        self.label_unit = 1.0 if data.label_scale is None else data.label_scale[1]
        self.is_of_text = "vocabulary" in data.fitted
        built_in = type(loss).__module__.startswith("mstrain.")
        self.wants_values = built_in and not getattr(loss, "takes_classes", False)

    def construct(self, *outputs_and_labels: Tensor) -> Tensor:
        *outputs, labels = outputs_and_labels
        if self.wants_values:
            labels = self._as_values(labels, like=outputs[0])
        return mean_loss(self.loss(*outputs, labels))

    def _as_values(self, labels: Tensor, like: Tensor) -> Tensor:
        if self.classes is not None and labels.dtype in FLOATS:
            if self.classes == 2 and like.size == len(labels):
                labels = labels[:, 1].reshape(like.shape)
        elif like.shape == (*labels.shape, 1) and self.classes in (None, 2):
            labels = labels.reshape(like.shape)
        elif self.classes is not None and (like.shape != labels.shape or self.classes != 2):
            labels = ops.one_hot(labels, self.classes)
        if labels.shape != like.shape:
            # Broadcasting would hide the mistake, and train on something else.
            fix = "make the network's output the same"
            if like.ndim > 2 >= labels.ndim:
                fix = "end the network with Flatten and then Dense"
            raise ShapeError(f"its labels have shape {labels.shape}; {fix}")
        return labels.astype(like.dtype)


class Objective(nn.Cell):
    """A batch's loss. Without a criterion, the network takes the whole batch and returns it."""

    def __init__(self, predictor: Predictor, criterion: Criterion | None) -> None:
        super().__init__(auto_prefix=False)
        self.predictor, self.criterion = predictor, criterion

    def construct(self, *batch: Tensor) -> Any:
        if self.criterion is None:
            return mean_loss(self.predictor(*batch))
        inputs, labels = batch
        return self.criterion(*self.predictor(inputs), labels)

    def share_of(self, part: list[Tensor], whole: list[Tensor]) -> Tensor | float:
        """How much a micro-batch's loss counts towards the batch's."""
        loss = self if self.criterion is None else self.criterion.loss
        return share_of(loss, part[-1], whole[-1])


def mean_loss(result: Any) -> Tensor:
    losses = as_tensors(result)
    if len(losses) > 1:
        raise UsageError(f"a loss is one tensor, not {len(losses)}; add them up")
    loss = losses[0].astype(widened(losses[0].dtype))
    return loss.mean() if loss.ndim else loss


def wants_classes(spec: LossSpec | None) -> bool | None:
    """Whether the loss is one over classes or one of regression, if its type says."""
    if spec is None or not isinstance(loss := spec.factory, type):
        return None
    if getattr(loss, "takes_classes", False) or issubclass(loss, CLASS_LOSSES):
        return True
    return False if issubclass(loss, REGRESSION_LOSSES) else None


class BuiltObjective(NamedTuple):
    objective: Objective
    outputs: tuple[Spec, ...]
    """What the network gives for the batch."""
    network: CellSpec
    """The config's, which now knows the arguments that were inferred."""


def build_objective(
    config: Config, data: DataInfo, batch: tuple[Spec, ...] | None = None
) -> BuiltObjective:
    """The config's network and loss, with new weights. It needs none of the data itself.

    They are checked on `batch`, by default one of `data.batch_size` samples as they are stored.
    """
    batch = batch or data.specs(config.data.batch_size)
    if config.loss is not None and len(batch) < 2:
        raise config.loss.entry.location.error(
            "the data has no labels for a loss; use `loss: none`"
        )
    preparation = Preparation(data)
    inputs = probe(preparation, batch if config.loss is None else batch[:1]).outputs
    network, outputs, spec = build_network(config.network, inputs, data)
    amp.apply_level(network, config.amp.level, config.amp.dtype)
    criterion = None
    if config.loss is not None:
        criterion = _build_criterion(config.loss, spec, outputs, batch[1], data)
    objective = Objective(Predictor(preparation, network), criterion)
    with config.network.blamed("the network"):
        objective.parameters_dict()  # files hold them by name, so names must differ
    return BuiltObjective(objective, outputs, spec)


def _build_criterion(
    spec: LossSpec, network: CellSpec, outputs: tuple[Spec, ...], labels: Spec, data: DataInfo
) -> Criterion:
    """The criterion, once it is known to fit the network's outputs and the labels."""
    rows = labels.shape[0]
    stored = data.specs(rows)[1]
    if "vocabulary" in data.fitted:  # it may be as long as the context, so shapes cannot tell
        spec = spec.with_defaults(axis=-1)
    loss = spec.build()
    if getattr(loss, "takes_classes", False):
        if data.classes is None:
            raise spec.entry.location.error(
                f"{spec.type} needs class labels, but the data's labels are {stored.dtype} values;"
                " use a loss such as MSELoss, or data with classes"
            )
        _check_width(loss, network, outputs[0].shape, stored.shape, data.classes)
        if labels != stored and isinstance(loss, nn.SoftmaxCrossEntropyWithLogits):
            loss = spec.build(sparse=False)  # mixing has made probabilities of the classes
    loss.source = str(spec.entry.location)
    apply_strategy(loss, spec, f"the loss ({spec.type})")
    if spec.to_float is not None:
        loss.to_float(spec.to_float)
    by_sample = all(output.shape[:1] == (rows,) for output in outputs)
    width = sum(prod(output.shape[1:]) for output in outputs) if by_sample else None
    criterion = Criterion(loss, data, width)
    with spec.blamed(f"{spec.type} cannot take the network's {shapes_in_words(outputs)}"):
        for each in dict.fromkeys([labels, stored]):
            probe(criterion, (*outputs, each))
    return criterion


def axis_of_classes(loss: nn.Cell, logits: Shape, labels: Shape) -> int | None:
    """The axis of the logits that holds one for each class, if there is one."""
    try:
        axis: int = getattr(loss, "class_axis", class_axis)(logits, labels)
    except ShapeError:
        return None
    return None if logits == labels else axis


def _check_width(
    loss: nn.Cell, network: CellSpec, logits: Shape, labels: Shape, classes: int
) -> None:
    axis = axis_of_classes(loss, logits, labels)
    if axis is not None and logits[axis] < classes:
        sized = [(cell, key) for cell in network.walk() for key in _SIZES if cell.entry.get(key)]
        cell, key = sized[-1] if sized else (network, "out_channels")
        raise cell.entry.location_of(key).error(
            f"the label {classes - 1} is outside the {logits[axis]} classes that the network"
            f" tells apart; the data has {classes}, so set `{key}` to {classes}, or leave it out"
        )


_SIZES = ("out_channels", "num_classes")
