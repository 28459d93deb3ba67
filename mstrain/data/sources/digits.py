"""The handwritten digits that come with the package. `digits.txt` has their credit and licence."""

from pathlib import Path

import numpy as np

from mstrain.core import register
from mstrain.data.dataset import Dataset, Split
from mstrain.data.source import Source

TABLE = Path(__file__).with_name("digits.csv.gz")


@register("digits")
class Digits(Source):
    """1,797 handwritten digits of 8x8 pixels, packaged. Every fifth is kept for evaluation."""

    def load(self, seed: int) -> Dataset:
        table = np.loadtxt(TABLE, np.uint8, delimiter=",")
        images, labels = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int32)
        held_out = np.arange(len(table)) % 5 == 0
        return Dataset(
            train=Split(images[~held_out], labels[~held_out]),
            eval=Split(images[held_out], labels[held_out]),
            classes=10,
            full_scale=16,
        )
