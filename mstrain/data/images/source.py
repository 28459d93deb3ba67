"""The `image_folder` source."""

from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from annotated_types import Gt, Le

from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.data.columns import subset
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.holdout import hold_out
from mstrain.data.images.decoders import sizes
from mstrain.data.images.decoding import Frame
from mstrain.data.images.files import ImageFiles
from mstrain.data.images.folders import (
    FILE,
    class_numbers,
    find_images,
    folder_of,
    frame_of,
    left_out,
)
from mstrain.data.images.masks import Masks, class_name, match_masks
from mstrain.data.io.array_files import is_array_file
from mstrain.data.io.files import folders_in, quoted
from mstrain.data.source import EvalFraction, FileSource, Request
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

    With `masks`, a folder of masks named as the images are, each pixel has a class, and images
    are stretched to `size` whole. Pixels of the value `mask_ignore` are not trained on or scored.
    """

    def __init__(
        self,
        path: Path,
        size: Side | tuple[Side, Side] | None = None,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        channels: Literal[1, 3] = 3,
        crop_fraction: Annotated[float, Gt(0), Le(1)] = 1.0,
        masks: Path | None = None,
        eval_masks: Path | None = None,
        mask_ignore: int | None = None,
    ) -> None:
        super().__init__(path, eval_path, eval_fraction)
        self.size = (size, size) if isinstance(size, int) else size
        self.channels, self.crop_fraction = channels, crop_fraction
        self.masks, self.eval_masks, self.mask_ignore = masks, eval_masks, mask_ignore
        if masks is None and (eval_masks, mask_ignore) != (None, None):
            raise UsageError("`eval_masks` and `mask_ignore` need `masks`")
        if masks is not None and crop_fraction != 1:
            raise UsageError("`crop_fraction` would cut off a part of the `masks`; leave it out")

    def provide(self, request: Request) -> Dataset:
        if self.masks is not None:
            return self._with_masks(self.masks)
        folder, eval_folder = self._folders()
        names, classes, notes = _classified(folder, request.wants_classes)
        frame = Frame(self.channels, *self._size(folder, names), self.crop_fraction)

        def split(folder: Path, names: list[str]) -> Split:
            labels = class_numbers(names, classes, folder) if classes else None
            return Split(ImageFiles(folder, names, frame), labels, {FILE: names})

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

    def read(self, path: Path, fitted: Fitted) -> Split:
        if self.masks is None or not path.is_dir() or is_array_file(path, fitted):
            return super().read(path, fitted)
        names, notes = self._images(path)
        return Split(ImageFiles(path, names, frame_of(fitted)), None, {FILE: names}, notes)

    def read_labelled(self, path: Path, fitted: Fitted) -> Split:
        if self.masks is None or not path.is_dir() or is_array_file(path, fitted):
            return super().read_labelled(path, fitted)
        split, known = self.read(path, fitted), fitted["masks"]
        images = [path / name for name in self._images(path)[0]]
        masks = Masks(images, self._masks_of(images, path, self.masks), split.inputs.shape[2:])
        labels = masks.labels(known["values"], self.mask_ignore)
        return Split(split.inputs, labels, split.identifiers, split.notes)

    def _with_masks(self, mask_folder: Path) -> Dataset:
        folder, eval_folder = self._folders()
        names, notes = self._images(folder)
        size, images = self._size(folder, names), [folder / name for name in names]
        masks = Masks(images, match_masks(images, mask_folder), size)
        values = masks.values(self.mask_ignore)
        labels = masks.labels(values, self.mask_ignore)

        def split(rows: Array) -> Split:
            chosen = [names[row] for row in rows.tolist()]
            files = ImageFiles(folder, chosen, Frame(self.channels, *size, None))
            return Split(files, subset(labels, rows), {FILE: chosen})

        train, held = hold_out(len(names), 0 if eval_folder else self.eval_fraction)
        palette = [list(pair) for pair in sorted(masks.palette.items())]
        dataset = Dataset(
            split(train),
            split(held) if len(held) else None,
            full_scale=255,
            class_names=tuple(map(class_name, values)),
            fitted={"crop_fraction": None, "masks": {"values": values, "palette": palette}},
            notes=tuple(notes),
            task="segmentation",
        )
        if eval_folder is None:
            return dataset
        return replace(dataset, eval=self.read_labelled(eval_folder, dataset.fitted))

    def _images(self, folder: Path) -> tuple[list[str], list[str]]:
        """The images and notes, without the masks if their folder is inside this one."""
        names, notes = find_images(folder)
        masks = [each for each in (self.masks, self.eval_masks) if each is not None]
        masks += [folder / each.name for each in masks]
        inside = [f"{x.relative_to(folder).as_posix()}/" for x in masks if x.is_relative_to(folder)]
        if not (names := [name for name in names if not name.startswith(tuple(inside))]):
            raise UsageError(f"{folder} has masks, but no images; keep them in separate folders")
        if "./" in inside:
            raise UsageError(f"{folder} is the folder of the masks; name that of the images")
        return names, notes

    def _masks_of(self, images: list[Path], folder: Path, trained_on: Path) -> list[Path]:
        """The masks of other images than the training's."""
        nearby = (parent / trained_on.name for parent in (folder, folder.parent))
        masks = self.eval_masks or next(filter(Path.is_dir, nearby), trained_on)
        if masks.resolve() != trained_on.resolve() or not self.path.is_dir():
            return match_masks(images, masks)
        # An image that is named like one of the training must not get that one's mask.
        training = self._folders()[0].resolve()
        own = [each.parent.resolve() / each.name for each in images]
        every = dict.fromkeys([*own, *(training / name for name in self._images(training)[0])])
        return match_masks(list(every), masks)[: len(images)]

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
