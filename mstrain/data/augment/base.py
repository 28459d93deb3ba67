"""What an item of `data.augment` is, and what it may ask of the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, TypeAlias

from annotated_types import Ge, Gt, Le

from mstrain.core.dtypes import FLOATS
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.errors import UsageError

Chance: TypeAlias = Annotated[float, Ge(0), Le(1)]
Positive: TypeAlias = Annotated[float, Gt(0)]


class Augmentation:
    """An item of `data.augment`. The constructor's arguments are its config keys."""

    registry_kind: ClassVar[str] = "augmentation"

    def fit(self, dataset: Dataset) -> Fitted:
        """Refuse data that this does not suit. Returns what to add to `Dataset.fitted`."""
        return {}


def fit_augmentations(dataset: Dataset, augmentations: Sequence[Augmentation]) -> Dataset:
    """The dataset with what the augmentations learnt from it, once all are known to suit it."""
    for augmentation in augmentations:
        if learnt := augmentation.fit(dataset):
            dataset = replace(dataset, fitted=dataset.fitted | learnt)
    return dataset


def has_masks(split: Split) -> bool:
    """Whether each pixel of an image has a label of its own."""
    labels = split.labels
    return labels is not None and labels.ndim > 2 and labels.shape[-2:] == split.inputs.shape[-2:]


def need_images(dataset: Dataset, moves_masks: bool) -> None:
    if dataset.train.inputs.ndim != 4:
        raise UsageError(
            "this takes images of (channels, height, width), but a sample has the shape"
            f" {dataset.train.inputs.shape[1:]}; take it out of `augment`"
        )
    labels = dataset.train.labels
    if labels is not None and labels.ndim > 2 and not (moves_masks and has_masks(dataset.train)):
        raise UsageError(
            f"labels of shape {labels.shape[1:]} would not move with their pixels; take this out"
            " of `augment`"
        )


def need_values(dataset: Dataset) -> None:
    if dataset.train.inputs.dtype not in FLOATS and dataset.full_scale is None:
        raise UsageError(
            f"the inputs are {dataset.train.inputs.dtype} ids, not measurements; take this out of"
            " `augment`"
        )
