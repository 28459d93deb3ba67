"""Write the data on which the segmentation recipe is measured: clothes on a noisy background.

    python benchmarks/write_scenes.py FOLDER [--fashion PATH]

Each of 2,000 scenes has three Fashion-MNIST pictures. A pixel's class is the background, or
whether it belongs to a garment, a shoe or a bag.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from mstrain.data import FashionMnist

SCENES, SIDE, PICTURES = 2000, 64, 3
KINDS = np.uint8([1, 1, 1, 1, 1, 2, 1, 2, 3, 2])

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--fashion", type=Path, help="the published files; by default, downloaded")
options = parser.parse_args()

pictures, labels = FashionMnist(options.fashion).load(0).train.columns
generator = np.random.default_rng(0)
for name in "images", "masks":
    (options.folder / name).mkdir(parents=True)
for scene in range(SCENES):
    image = generator.integers(0, 100, (SIDE, SIDE), np.uint8)
    mask = np.zeros_like(image)
    for row in range(PICTURES * scene, PICTURES * (scene + 1)):
        top, left = generator.integers(SIDE - 28, size=2)
        window, is_shown = np.s_[top : top + 28, left : left + 28], pictures[row, 0] > 20
        image[window][is_shown] = pictures[row, 0][is_shown]
        mask[window][is_shown] = KINDS[labels[row]]
    Image.fromarray(image).save(options.folder / f"images/{scene}.png")
    Image.fromarray(mask).save(options.folder / f"masks/{scene}.png")
