"""The base classes of everything that `data.type` can name."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated, ClassVar, TypeAlias

from annotated_types import Ge, Lt

from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.images.folders import read_images, takes_images
from mstrain.data.io.array_files import is_array_file, read_array_file
from mstrain.errors import UsageError

EvalFraction: TypeAlias = Annotated[float, Ge(0), Lt(1)]


class Source(ABC):
    """A `data.type`. The constructor's arguments are its config keys; it opens no file."""

    registry_kind: ClassVar[str] = "source"

    @abstractmethod
    def load(self, seed: int) -> Dataset:
        """Read the data. Anything random in it must depend on `seed` alone."""

    def load_for(self, seed: int, wants_classes: bool | None) -> Dataset:
        """What a run calls. Override it where labels may be read as classes or as values.

        `wants_classes` is True for a loss over classes, False for a regression loss, and None
        when the loss does not say.
        """
        return self.load(seed)

    def read(self, path: Path, fitted: Fitted) -> Split:
        """Other data, prepared as the training data was, from `Dataset.fitted` alone.

        Every sample is there, in the order of the input. There are labels only if each sample
        has one that the training knew. Unless overridden, this reads array files, and image
        files if the training's samples were pixels.
        """
        if not path.exists():
            raise UsageError(f"there is no {path}")
        if is_array_file(path):
            return read_array_file(path, fitted)
        if takes_images(fitted):
            return read_images(path, fitted)
        raise UsageError(
            f"cannot read {path}: this network takes arrays. Give an .npy, an .npz with `x`, or a"
            " folder with x.npy"
        )

    def read_labelled(self, path: Path, fitted: Fitted) -> Split:
        """As `read`, for evaluation, so that labels which cannot be used are an error.

        A table's rows with no label are left out instead, and counted in the split's `notes`.
        """
        split = self.read(path, fitted)
        if split.labels is None and "label" in fitted:
            raise UsageError(split.label_fault or f"{path} has no labels to evaluate against")
        return split


class FileSource(Source):
    """The user's own data. `eval_path` holds that for evaluation, or else a fraction of it does."""

    def __init__(self, path: Path, eval_path: Path | None, eval_fraction: float) -> None:
        self.path = Path(path)
        self.eval_path = None if eval_path is None else Path(eval_path)
        self.eval_fraction = eval_fraction if eval_path is None else 0.0

    def load(self, seed: int) -> Dataset:
        return self.load_for(seed, wants_classes=None)

    @abstractmethod
    def load_for(self, seed: int, wants_classes: bool | None) -> Dataset: ...
