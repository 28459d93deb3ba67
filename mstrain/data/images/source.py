"""The `image_folder` source."""

from math import ceil
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from annotated_types import Gt, Le

from mstrain.core import register
from mstrain.data.dataset import Dataset, Split
from mstrain.data.holdout import hold_out
from mstrain.data.images.decoders import sizes
from mstrain.data.images.decoding import Frame
from mstrain.data.images.files import ImageFiles
from mstrain.data.images.folders import class_numbers, find_images, folder_of, left_out
from mstrain.data.io.files import folders_in, quoted
from mstrain.data.source import EvalFraction, FileSource
from mstrain.errors import UsageError

MAX_SIDE = 8192
USUAL_SIDE = 224
SURVEYED_FILES = 1000
"""So many headers are read before training starts. The other files wait for their batch."""
_EVAL_FOLDERS = ("val", "valid", "validation", "eval", "test")

Side: TypeAlias = Annotated[int, Gt(0), Le(MAX_SIDE)]


@register("image_folder")
class ImageFolder(FileSource):
    """A folder for each class, with its images. They are scaled to cover `size`, and cropped.

    `size` is a side or [height, width]. It defaults to the images' own if they share one of up
    to 224 pixels, and else to 224. `crop_fraction` keeps only that much of the middle.
    """

    def __init__(
        self,
        path: Path,
        size: Side | tuple[Side, Side] | None = None,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        channels: Literal[1, 3] = 3,
        crop_fraction: Annotated[float, Gt(0), Le(1)] = 1.0,
    ) -> None:
        super().__init__(path, eval_path, eval_fraction)
        self.size = (size, size) if isinstance(size, int) else size
        self.channels, self.crop_fraction = channels, crop_fraction

    def load_for(self, seed: int, wants_classes: bool | None) -> Dataset:
        folder, eval_folder = self._folders()
        names, classes, notes = _classified(folder, wants_classes)
        frame = Frame(self.channels, *self._size(folder, names), self.crop_fraction)

        def split(folder: Path, names: list[str]) -> Split:
            labels = class_numbers(names, classes, folder) if classes else None
            return Split(ImageFiles(folder, names, frame), labels, names)

        if eval_folder is None:
            labels = class_numbers(names, classes, folder) if classes else None
            parts = hold_out(len(names), self.eval_fraction, labels)
            names, held = ([names[row] for row in rows.tolist()] for rows in parts)
        else:
            held, more_notes = find_images(eval_folder)
            _survey(eval_folder, held)
            notes += more_notes
        return Dataset(
            split(folder, names),
            split(eval_folder or folder, held) if held else None,
            full_scale=255,
            class_names=tuple(classes) or None,
            fitted={"crop_fraction": self.crop_fraction},
            notes=tuple(notes),
        )

    def _folders(self) -> tuple[Path, Path | None]:
        """Those for training and evaluation. `train` and `val` are parts, not classes."""
        if not self.path.is_dir():
            raise UsageError(f"there is no folder {self.path}")
        inside = folders_in(self.path)
        train = inside.get("train")
        held = next((inside[name] for name in _EVAL_FOLDERS if name in inside), None)
        # A class may be called `train` too, but then its neighbours are other classes.
        if train is None or not (held or (len(inside) == 1 and folders_in(train))):
            return self.path, self.eval_path
        if held is not None and folders_in(train) and not folders_in(held):
            held = None  # a test set without labels
        return train, self.eval_path or held

    def _size(self, folder: Path, names: list[str]) -> tuple[int, int]:
        first, *others = _survey(folder, names)
        shared = not others and max(first) <= USUAL_SIDE
        return self.size or (first if shared else (USUAL_SIDE, USUAL_SIDE))


def _classified(folder: Path, wants_classes: bool | None) -> tuple[list[str], list[str], list[str]]:
    """The images, their classes' names and notes. Without classes, the images have no labels."""
    names, notes = find_images(folder)
    folders = [folder_of(name) for name in names]
    classes = sorted(set(folders) - {""})
    if len(classes) < 2 and wants_classes is not None:
        found = f"only the class {quoted(classes[0])}" if classes else "no class folders"
        raise UsageError(
            f"{folder} has {found}; give each class a folder of its images, as in cat/1.jpg and"
            " dog/1.jpg"
        )
    if classes:
        loose = [name for name, inside in zip(names, folders, strict=True) if not inside]
        names = [name for name, inside in zip(names, folders, strict=True) if inside]
        notes += left_out(loose, "image", "outside the class folders")
    return names, classes, notes


def _survey(folder: Path, names: list[str]) -> set[tuple[int, int]]:
    chosen = names[:: ceil(len(names) / SURVEYED_FILES)]
    return set(sizes([str(folder.absolute() / name) for name in chosen]))
