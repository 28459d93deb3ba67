import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from mstrain.core.registry import registered
from mstrain.data import Dataset, Split, fit_augmentations, normalization
from mstrain.data.augment import (
    Cutmix,
    Erasing,
    Flip,
    Mixup,
    Normalize,
    PadCrop,
    RandomResizedCrop,
)
from mstrain.data.batches import training_batches
from mstrain.errors import UsageError

PIXELS = np.random.default_rng(0).integers(1, 256, size=(400, 3, 12, 10), dtype=np.uint8)
IMAGES = Dataset(Split(PIXELS, np.arange(400)), full_scale=255)
SHADES = np.arange(8, dtype=np.uint8) * 30
FLAT = Dataset(
    Split(np.tile(SHADES[:, None, None, None], (1, 1, 16, 12)), np.arange(8)), None, 8, 255
)


def augmented(augmentation):
    """All images after it, and before."""
    ((images, rows),) = training_batches(IMAGES, [augmentation], 400, 0, 1)
    return images.array(), PIXELS[rows.array()]


def mixed_epochs(augmentations, dataset=FLAT, count=200):
    for epoch in range(count):
        ((inputs, labels),) = training_batches(dataset, augmentations, 8, 0, epoch)
        yield inputs.array(), labels.array()


@pytest.mark.parametrize(("mode", "as_numpy"), [("zeros", "constant"), ("reflect", "reflect")])
def test_pad_crop_shifts_by_each_offset_alike(mode, as_numpy):
    after, before = augmented(PadCrop(1, mode))
    padded = np.pad(before, [(0, 0), (0, 0), (1, 1), (1, 1)], as_numpy)
    counts = [
        (after == padded[:, :, top : top + 12, left : left + 10]).all((1, 2, 3)).sum()
        for top in range(3)
        for left in range(3)
    ]
    assert sum(counts) == 400
    assert min(counts) > 25


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 3), ("vertical", 2)])
def test_flip_mirrors_its_share(direction, axis):
    after, before = augmented(Flip(0.25, direction))
    flipped = (after != before).any((1, 2, 3))
    assert 70 < flipped.sum() < 130
    assert_array_equal(after[flipped], np.flip(before, axis)[flipped])


def test_a_resized_crop_is_pillows():
    crop, draws = RandomResizedCrop(), np.random.default_rng(1).random((30, 4))
    images = PIXELS[:30].astype(np.float32)
    for image, found, each in zip(
        images, crop.apply(images, draws), crop.crops(draws), strict=True
    ):
        plane = Image.fromarray(image[1])
        expected = plane.resize((10, 12), Image.Resampling.BILINEAR, each.box(10, 12))
        assert_allclose(found[1], expected, atol=1e-3)


@pytest.mark.parametrize(("width", "height"), [(100, 100), (300, 100), (100, 250)])
def test_crops_keep_to_their_bounds(width, height):
    crops = RandomResizedCrop((0.1, 0.9), (0.5, 2)).crops(np.random.default_rng(1).random((500, 4)))
    left, top, right, bottom = np.array([each.box(width, height) for each in crops]).T
    assert min(left.min(), top.min(), (width - right).min(), (height - bottom).min()) >= 0
    areas = (right - left) * (bottom - top) / (width * height)
    assert 0.1 <= areas.min() < 0.12
    assert 0.5 < areas.max() <= 0.9
    aspects = np.log2((right - left) / (bottom - top))
    assert_allclose(np.quantile(aspects, [0, 0.5, 1]), [-1, 0, 1], atol=0.1)


def test_erasing_paints_one_rectangle_in_the_mean_colour():
    after, before = augmented(Erasing(0.5, scale=(0.2, 0.3)))
    changed = (after != before).any(1)
    assert 160 < changed.any((1, 2)).sum() < 240
    areas = []
    for row in np.flatnonzero(changed.any((1, 2))):
        mask = changed[row]
        assert_array_equal(mask, np.outer(mask.any(1), mask.any(0)))
        assert abs(after[row][:, mask].T - before[row].mean((1, 2))).max() <= 0.5
        areas.append(mask.mean())
    assert np.mean(areas) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("mixings", [[Mixup(1)], [Cutmix()], [Mixup(1), Cutmix()]])
def test_soft_labels_say_how_much_of_each_image_is_there(mixings):
    blended = pasted = 0
    for inputs, labels in mixed_epochs(mixings):
        assert_allclose(labels.sum(1), 1, rtol=1e-6)
        assert_allclose(inputs.mean((1, 2, 3), np.float64), labels @ SHADES, atol=1e-4)
        pasted += np.ptp(inputs[0]) > 0
        blended += not np.isin(inputs, SHADES).all()
    for kind, count in (Mixup, blended), (Cutmix, pasted):
        listed = any(isinstance(each, kind) for each in mixings)
        assert count == pytest.approx(200 * listed / len(mixings), rel=0.2)


def test_mixup_draws_from_the_beta_distribution():
    shares = Mixup(0.2, probability=0.5).draw(np.random.default_rng(0), 20_000)[:, 0]
    assert shares.mean() == pytest.approx(0.75, abs=0.01)
    assert (shares * (1 - shares)).mean() == pytest.approx(0.5 * 0.2 / (4 * 0.2 + 2), abs=0.002)


def test_mixup_blends_regression_labels_as_it_does_the_inputs():
    values = np.arange(8.0)
    ((inputs, labels),) = mixed_epochs([Mixup(9)], Dataset(Split(values[:, None], 2 * values)), 1)
    assert_allclose(labels, 2 * inputs[:, 0])
    assert (labels % 1 != 0).all()


def test_normalize_measures_what_is_not_given():
    mean, std = normalization(fit_augmentations(IMAGES, [Normalize()]).fitted)
    assert_allclose(mean, (PIXELS / 255).mean((0, 2, 3)).reshape(3, 1, 1), rtol=1e-6)
    assert_allclose(std, (PIXELS / 255).std((0, 2, 3)).reshape(3, 1, 1), rtol=1e-6)
    mean, half_given = normalization(fit_augmentations(IMAGES, [Normalize(mean=0.5)]).fitted)
    assert (mean.ravel().tolist(), half_given.tolist()) == ([0.5] * 3, std.tolist())
    assert normalization(IMAGES.fitted) is None


def test_normalize_leaves_the_batches_to_the_step():
    assert_array_equal(*augmented(Normalize()))


TOKENS = Dataset(Split(np.ones((4, 5), np.int32), np.ones((4, 5), np.int32)), classes=2)
MASKS = Dataset(Split(PIXELS, PIXELS), full_scale=255)


@pytest.mark.parametrize("name", registered("augmentation"))
def test_every_augmentation_suits_images_and_refuses_tokens(name):
    augmentation = registered("augmentation")[name]()
    fit_augmentations(FLAT, [augmentation])
    with pytest.raises(UsageError, match="out of `augment`"):
        fit_augmentations(TOKENS, [augmentation])


@pytest.mark.parametrize(
    ("dataset", "augmentations", "message"),
    [
        (MASKS, [Cutmix()], "would not move with their pixels"),
        (IMAGES, [PadCrop(10)], "below the 10 pixels"),
        (IMAGES, [Normalize((0.1, 0.2))], "2 values.*3 channels"),
        (IMAGES, [Normalize(120, 60)], "divide `mean` and `std` by 255"),
        (IMAGES, [Normalize(), Normalize()], "twice"),
        (Dataset(Split(PIXELS), full_scale=255), [Mixup()], "one label for each sample"),
    ],
)
def test_unsuitable_settings_are_refused(dataset, augmentations, message):
    with pytest.raises(UsageError, match=message):
        fit_augmentations(dataset, augmentations)
