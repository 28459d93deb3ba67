"""A text, for learning to predict its next character."""

import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import numpy as np
from annotated_types import Gt
from numpy.lib.stride_tricks import sliding_window_view

from mstrain.core import register
from mstrain.core.dtypes import Array, int32
from mstrain.data.columns import Computed, Spool, held_if_small
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.holdout import held_count
from mstrain.data.io.files import files_in, not_text, reading
from mstrain.data.source import EvalFraction, FileSource
from mstrain.errors import UsageError

PIECE_CHARACTERS = 1 << 20


@register("text")
class Text(FileSource):
    """A text file, or a folder of .txt files, in windows of `context` characters.

    A window's labels are the characters that follow its own. One starts every `stride`
    characters, by default where the last one ends. The end of the text is for evaluation.
    """

    def __init__(
        self,
        path: Path,
        context: Annotated[int, Gt(0)] = 64,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        stride: Annotated[int, Gt(0)] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(path, eval_path, eval_fraction)
        self.context, self.stride, self.encoding = context, stride or context, encoding

    def load_for(self, seed: int, wants_classes: bool | None) -> Dataset:
        seen = np.zeros(sys.maxunicode + 1, bool)
        for path in filter(None, (self.path, self.eval_path)):
            for _, _, codes in self._pieces(path):
                seen[codes.astype(np.intp)] = True  # NumPy's quick index type
        vocabulary = "".join(map(chr, np.flatnonzero(seen)))
        tokens = self._tokens(self.path, vocabulary)
        end = len(tokens) - held_count(len(tokens), self.eval_fraction)
        train = _windows(tokens[:end], self.context, self.stride, f"{self.path}, for training,")
        held = None
        if self.eval_path is not None:
            other = self._tokens(self.eval_path, vocabulary)
            held = _windows(other, self.context, self.context, str(self.eval_path))
        elif self.eval_fraction:
            held = _windows(
                tokens[end:], self.context, self.context, f"{self.path}, for evaluation,"
            )
        return Dataset(
            train, held, class_names=tuple(vocabulary), fitted={"vocabulary": vocabulary}
        )

    def read(self, path: Path, fitted: Fitted) -> Split:
        """Windows over the whole text: the last one overlaps its neighbour to reach the end."""
        tokens, (context,) = self._tokens(path, fitted["vocabulary"]), fitted["input"]["shape"]
        every = _windows(tokens, context, 1, str(path))
        starts = np.unique(np.append(np.arange(0, len(every), context), len(every) - 1))
        inputs, labels = every.columns
        return Split(
            held_if_small(Computed(len(starts), lambda rows: inputs[starts[rows]])),
            Computed(len(starts), lambda rows: labels[starts[rows]]),
        )

    def read_labelled(self, path: Path, fitted: Fitted) -> Split:
        (context,) = fitted["input"]["shape"]
        return _windows(self._tokens(path, fitted["vocabulary"]), context, context, str(path))

    def _tokens(self, path: Path, vocabulary: str) -> Array:
        if not isinstance(vocabulary, str):
            raise UsageError("the run's run.json is damaged: its `data.vocabulary` is not text")
        token_of = np.full(sys.maxunicode + 1, -1, int32)
        token_of[[ord(each) for each in vocabulary]] = np.arange(len(vocabulary))
        with Spool((), int32) as spool:
            for file, line, codes in self._pieces(path):
                tokens = token_of.take(codes)
                if tokens[first := tokens.argmin()] < 0:
                    line += int(np.count_nonzero(codes[:first] == ord("\n")))
                    raise UsageError(
                        f"{file}:{line}: the character {chr(codes[first])!r} is not in the text"
                        " that the network was trained on; take it out"
                    )
                spool.append(tokens)
            return spool.finish()

    def _pieces(self, path: Path) -> Iterator[tuple[Path, int, Array]]:
        """The text's code points, a piece at a time, each with its file and first line."""
        files = (
            [path / name for name in files_in(path, [".txt"]).names] if path.is_dir() else [path]
        )
        for file in files:
            with reading(file, self.encoding), file.open(encoding=self.encoding) as stream:
                line, piece = 1, _piece(stream).removeprefix("\ufeff")
                while piece:
                    if "\0" in piece:
                        raise not_text(file, self.encoding)
                    yield file, line, np.frombuffer(piece.encode("utf-32-le"), "<u4")
                    line, piece = line + piece.count("\n"), _piece(stream)


def _piece(stream: TextIO) -> str:
    """Whole lines where possible, with each accent joined to its letter."""
    text = stream.read(PIECE_CHARACTERS) + stream.readline(PIECE_CHARACTERS)
    return unicodedata.normalize("NFC", text)


def _windows(tokens: Array, context: int, stride: int, origin: str) -> Split:
    if len(tokens) <= context:
        raise UsageError(
            f"{origin} has {len(tokens):,} characters, but a window and its label take"
            f" {context + 1:,}; give more text, or lower `context`"
        )
    windows = sliding_window_view(tokens, context + 1)[::stride]
    return Split(windows[:, :-1], windows[:, 1:])
