"""The augmentations of `data.augment`.

None of them holds a random generator: each is handed its uniform numbers, so a sample comes out
the same whoever reads it, and whenever.
"""

from mstrain.data.augment.base import Augmentation, fit_augmentations
from mstrain.data.augment.mixing import Cutmix, Mixing, Mixup
from mstrain.data.augment.normalize import Normalize, normalization
from mstrain.data.augment.photos import ColorJitter, RandAugment
from mstrain.data.augment.transforms import (
    Erasing,
    Flip,
    PadCrop,
    RandomResizedCrop,
    Transform,
    transformed,
)

__all__ = [
    "Augmentation",
    "ColorJitter",
    "Cutmix",
    "Erasing",
    "Flip",
    "Mixing",
    "Mixup",
    "Normalize",
    "PadCrop",
    "RandAugment",
    "RandomResizedCrop",
    "Transform",
    "fit_augmentations",
    "normalization",
    "transformed",
]
