"""Where samples come from, and how they become batches."""

from mstrain.data.augment import Augmentation, Transform, fit_augmentations, normalization
from mstrain.data.columns import Column
from mstrain.data.dataset import Dataset, Split
from mstrain.data.images.source import ImageFolder
from mstrain.data.series.source import Series
from mstrain.data.source import Request, Source
from mstrain.data.sources.arrays import Arrays
from mstrain.data.sources.cifar import Cifar10, Cifar100
from mstrain.data.sources.digits import Digits
from mstrain.data.sources.mnist import FashionMnist, Mnist
from mstrain.data.sources.synthetic import Random
from mstrain.data.sources.text import Text
from mstrain.data.tables.source import Csv, Excel, Jsonl, Parquet

__all__ = [
    "Arrays",
    "Augmentation",
    "Cifar10",
    "Cifar100",
    "Column",
    "Csv",
    "Dataset",
    "Digits",
    "Excel",
    "FashionMnist",
    "ImageFolder",
    "Jsonl",
    "Mnist",
    "Parquet",
    "Random",
    "Request",
    "Series",
    "Source",
    "Split",
    "Text",
    "Transform",
    "fit_augmentations",
    "normalization",
]
