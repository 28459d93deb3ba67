"""MNIST and Fashion-MNIST, which share a format."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from mstrain.core import register
from mstrain.data.dataset import Dataset, Split, check_classes
from mstrain.data.io.download import Published, download
from mstrain.data.io.idx import read_idx
from mstrain.data.source import Source
from mstrain.errors import UsageError
from mstrain.system.caches import cache_folder

CLASSES = 10


class IdxSource(Source):
    """Four IDX files in `path`, packed or not. Without a `path` they are downloaded once."""

    cache_name: ClassVar[str]
    base_url: ClassVar[str]
    files: ClassVar[tuple[Published, ...]]
    class_names: ClassVar[tuple[str, ...] | None] = None

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    def load(self, seed: int) -> Dataset:
        folder = self.path or cache_folder("data", self.cache_name)
        if self.path is None:
            for file in self.files:
                download(file, self.base_url, folder)
        train, test = (_read_split(folder, part) for part in ("train", "t10k"))
        return Dataset(train, test, CLASSES, full_scale=255, class_names=self.class_names)


@register("mnist")
class Mnist(IdxSource):
    """70,000 handwritten digits of 28x28 pixels, by LeCun, Cortes and Burges."""

    cache_name = "mnist"
    base_url = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    files = (
        Published(
            "train-images-idx3-ubyte.gz",
            9_912_422,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        Published(
            "train-labels-idx1-ubyte.gz",
            28_881,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        Published(
            "t10k-images-idx3-ubyte.gz",
            1_648_877,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        Published(
            "t10k-labels-idx1-ubyte.gz",
            4_542,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    )


@register("fashion_mnist")
class FashionMnist(IdxSource):
    """70,000 pictures of clothes in 28x28 pixels and ten classes, by Zalando Research."""

    cache_name = "fashion_mnist"
    class_names = (
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
        "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    )  # fmt: skip
    base_url = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    )
    files = (
        Published(
            "train-images-idx3-ubyte.gz",
            26_421_880,
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        Published(
            "train-labels-idx1-ubyte.gz",
            29_515,
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
        Published(
            "t10k-images-idx3-ubyte.gz",
            4_422_102,
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        Published(
            "t10k-labels-idx1-ubyte.gz",
            5_148,
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    )


def _read_split(folder: Path, part: str) -> Split:
    image_file, label_file = _find(folder, f"{part}-images", 3), _find(folder, f"{part}-labels", 1)
    images, labels = read_idx(image_file, rank=3), read_idx(label_file, rank=1)
    if len(images) != len(labels):
        raise UsageError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels"
        )
    check_classes(labels, CLASSES, str(label_file))
    return Split(images[:, np.newaxis], labels.astype(np.int32))


def _find(folder: Path, stem: str, rank: int) -> Path:
    # The archives hold a name with a dot, which some unpackers restore.
    for ending in f"-idx{rank}-ubyte", f".idx{rank}-ubyte", f"-idx{rank}-ubyte.gz":
        if (path := folder / (stem + ending)).is_file():
            return path
    raise UsageError(
        f"there is no {path.name} in {folder}; set `path` to the folder that holds the four"
        " published files, or leave it out to download them"
    )
