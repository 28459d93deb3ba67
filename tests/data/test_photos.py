"""Colour jitter and RandAugment, on pictures whose results can be worked out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mstrain.data import Dataset, Split
from mstrain.data.augment import ColorJitter, RandAugment
from mstrain.errors import UsageError

PIXELS = np.random.default_rng(0).integers(20, 160, size=(14, 3, 20, 20), dtype=np.uint8)


def test_jitter_scales_within_its_limits():
    draws = np.linspace(0, 1, 14)[:, None].repeat(8, 1)
    factors = (0.5 + draws[:, :1])[..., None, None]
    assert_allclose(ColorJitter(0.5, 0, 0).apply(PIXELS.copy(), draws), PIXELS * factors, atol=1)
    grey = ColorJitter(0, 0, 1).apply(PIXELS.copy(), draws * 0)
    assert_allclose(grey[:, 1], np.einsum("nchw,c->nhw", PIXELS, [0.299, 0.587, 0.114]), atol=1)
    red = np.array([200, 0, 0], np.uint8).reshape(1, 3, 1, 1)
    assert ColorJitter(0, 0, 0, 1 / 3).apply(red, np.ones((1, 8))).ravel().tolist() == [0, 200, 0]


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_takes_each_operation_by_its_draw(channels):
    before, draws = PIXELS[:, :channels], np.zeros((14, RandAugment.draws))
    draws[:, 0] = (np.arange(14) + 0.5) / 14
    after = RandAugment(1, 10).apply(before.copy(), draws)
    assert (after != before).any((1, 2, 3)).sum() == (14 if channels == 3 else 13)
    assert_array_equal(after[2], 255 - before[2])
    assert_array_equal(after[3], before[3] & 0xF0)
    assert_array_equal(after[12, ..., :11], before[12, ..., 9:])
    assert_array_equal(RandAugment(probability=0).apply(before.copy(), draws), before)


def test_measurements_and_masks_are_refused():
    with pytest.raises(UsageError, match="from 0 to 255"):
        ColorJitter().fit(Dataset(Split(PIXELS / 2, np.arange(14))))
    with pytest.raises(UsageError, match="would not move"):
        RandAugment().fit(Dataset(Split(PIXELS, PIXELS[:, 0]), full_scale=255))
