"""CIFAR-10 and CIFAR-100 in their binary version: records of label bytes and then three planes."""

from math import prod
from pathlib import Path
from typing import ClassVar

import numpy as np

from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.data.dataset import Dataset, Split, check_classes
from mstrain.data.io.download import Published, download, unpack
from mstrain.data.io.files import reading
from mstrain.data.source import Source
from mstrain.errors import UsageError
from mstrain.system.caches import cache_folder

IMAGE_SHAPE = (3, 32, 32)
MAX_BYTES = 1 << 28
MAX_NAMES_BYTES = 1 << 16


class CifarSource(Source):
    """The published archive, or its files, at `path`. Without a `path` it is downloaded once."""

    base_url: ClassVar[str] = "https://www.cs.toronto.edu/~kriz/"
    archive: ClassVar[Published]
    unpacked_name: ClassVar[str]
    train_files: ClassVar[tuple[str, ...]]
    eval_file: ClassVar[str]
    names_file: ClassVar[str]
    classes: ClassVar[int]
    label_bytes: ClassVar[int]
    """The last of them is the class."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    def load(self, seed: int) -> Dataset:
        folder = self._folder()
        train, test = (self._split(folder, each) for each in (self.train_files, (self.eval_file,)))
        return Dataset(train, test, self.classes, 255, self._class_names(folder / self.names_file))

    def _folder(self) -> Path:
        archive = None
        if self.path is not None:
            for folder in self.path, self.path / self.unpacked_name:
                if (folder / self.train_files[0]).is_file():
                    return folder
            archive = self._archive_at(self.path)
        cache = cache_folder("data", f"cifar{self.classes}")
        names = (*self.train_files, self.eval_file, self.names_file)
        if not all((cache / name).is_file() for name in names):
            unpack(archive or download(self.archive, self.base_url, cache), names, cache)
        return cache

    def _archive_at(self, path: Path) -> Path:
        archive = path if path.is_file() else path / self.archive.name
        if self.archive.is_at(archive):
            return archive
        if archive.is_file():
            raise UsageError(
                f"{archive} does not have the checksum of the published {self.archive.name}; get"
                " that again, or unpack this one and set `path` to the folder"
            )
        raise UsageError(
            f"there is no {self.train_files[0]} in {path}; set `path` to the binary version"
            f" ({self.archive.name}, packed or not), or leave it out to download that. The Python"
            " version is made of pickles, which can run code and are never opened"
        )

    def _split(self, folder: Path, names: tuple[str, ...]) -> Split:
        records = [self._records(folder / name) for name in names]
        images = np.concatenate([each[:, self.label_bytes :] for each in records])
        labels = np.concatenate([each[:, self.label_bytes - 1] for each in records])
        return Split(images.reshape(-1, *IMAGE_SHAPE), labels.astype(np.int32))

    def _records(self, path: Path) -> Array:
        record_bytes = self.label_bytes + prod(IMAGE_SHAPE)
        with reading(path):
            size = path.stat().st_size
            if not 0 < size <= MAX_BYTES or size % record_bytes:
                raise UsageError(
                    f"{path} has {size:,} bytes, but should hold whole records of {record_bytes:,},"
                    f" up to {MAX_BYTES:,} in all; get the file again"
                )
            records = np.memmap(path, np.uint8, "r").reshape(-1, record_bytes)
        check_classes(records[:, self.label_bytes - 1], self.classes, str(path))
        return records

    def _class_names(self, path: Path) -> tuple[str, ...] | None:
        if not path.is_file():
            return None
        with reading(path), path.open(encoding="utf-8-sig", errors="replace") as file:
            names = tuple(file.read(MAX_NAMES_BYTES).split())
        if len(names) != self.classes:
            raise UsageError(f"{path} has {len(names)} names for {self.classes} classes")
        return names


@register("cifar10")
class Cifar10(CifarSource):
    """60,000 photos of 32x32 pixels in ten classes, by Krizhevsky, Nair and Hinton."""

    archive = Published(
        "cifar-10-binary.tar.gz",
        170_052_171,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    )
    unpacked_name = "cifar-10-batches-bin"
    train_files = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
    eval_file, names_file = "test_batch.bin", "batches.meta.txt"
    classes, label_bytes = 10, 1


@register("cifar100")
class Cifar100(CifarSource):
    """60,000 photos of 32x32 pixels in 100 classes, by Krizhevsky, Nair and Hinton."""

    archive = Published(
        "cifar-100-binary.tar.gz",
        168_513_733,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    )
    unpacked_name = "cifar-100-binary"
    train_files = ("train.bin",)
    eval_file, names_file = "test.bin", "fine_label_names.txt"
    classes, label_bytes = 100, 2
