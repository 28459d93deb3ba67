"""Finding what a misspelt word was meant to be."""

from collections.abc import Collection
from difflib import get_close_matches
from unicodedata import normalize

MAX_LISTED = 16
ALIKE, NEARLY_THE_SAME = 0.6, 0.8

_OTHER_FRAMEWORKS = {
    "Dense": "linear",
    "bfloat16": "bf16",
    "data": "dataset",
    "float16": "fp16 half",
    "float32": "fp32 float",
    "gpu": "cuda",
    "has_bias": "bias use_bias",
    "in_channels": "in_features",
    "learning_rate": "lr",
    "max_lr": "learning_rate lr",
    "network": "model net",
    "out_channels": "out_features units filters",
    "pynative": "eager",
    "sigma": "std",
}
"""What other frameworks call our names."""


def nearest(word: str, choices: Collection[str], likeness: float = ALIKE) -> str | None:
    """Return the choice that `word` most likely misspells or abbreviates."""
    typed = normalize("NFKC", word[:100]).lower()
    for choice, synonyms in _OTHER_FRAMEWORKS.items():
        if choice in choices and typed in synonyms.split():
            return choice
    by_spelling = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(typed, by_spelling, n=1, cutoff=likeness):
        return by_spelling[close[0]]
    for spelling, choice in by_spelling.items():
        abbreviates = typed == initials(spelling) or (
            len(spelling) > 1 and spelling == initials(typed)
        )
        if abbreviates or (likeness <= ALIKE and typed in spelling.split("_")):
            return choice
    return None


def initials(name: str) -> str:
    """Abbreviate a name, as in `lr` for `learning_rate`."""
    return "".join(word[:1] for word in name.split("_"))


def advice(word: str, choices: Collection[str], list_all: bool = True) -> str:
    """Return a suggestion to append to an error about the unknown `word`."""
    for choice in choices:
        if word.startswith("0") and choice.lower() == "o" + word[1:]:
            return f"; write `{choice}`, with the letter O and not a zero"
    if guess := nearest(word, choices):
        return f"; did you mean `{guess}`?"
    if list_all and 0 < len(choices) <= MAX_LISTED:
        return f"; choose from {', '.join(choices)}"
    return ""
