"""The tokenizer of a model that was trained on the characters of a `text`."""

import unicodedata
from collections.abc import Sequence

from mstrain.errors import UsageError


class Characters:
    stops: Sequence[int] = ()

    def __init__(self, vocabulary: str) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        if -1 in (tokens := [self._vocabulary.find(each) for each in text]):
            raise UsageError(
                f"the character {text[tokens.index(-1)]!r} is not in the text that the network was"
                " trained on; take it out"
            )
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        """A network may have more outputs than there are characters. Those spell nothing."""
        return "".join(self._vocabulary[each : each + 1] for each in ids)
