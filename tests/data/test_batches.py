import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mstrain.data import Column, Dataset, Split, prefetch
from mstrain.data import batches as batching
from mstrain.data.augment import Cutmix, Erasing, Flip, Mixup, PadCrop, RandomResizedCrop
from mstrain.data.batches import batch_specs, batches, training_batches
from mstrain.errors import UsageError

PIXELS = np.random.default_rng(0).integers(256, size=(45, 3, 6, 7), dtype=np.uint8)
IMAGES = Dataset(Split(PIXELS.copy(), np.arange(45, dtype=np.int32)), classes=45, full_scale=255)
TRANSFORMS = [RandomResizedCrop(), PadCrop(2), Flip(), Erasing()]
PIPELINES = {"plain": [], "transforms": TRANSFORMS, "mixed": [*TRANSFORMS, Mixup(1), Cutmix()]}


@pytest.fixture(params=PIPELINES)
def augmentations(request):
    return PIPELINES[request.param]


def epoch(augmentations, batch_size=7, seed=0, number=1, **where):
    made = training_batches(IMAGES, augmentations, batch_size, seed, number, **where)
    return [[tensor.array() for tensor in batch] for batch in made]


def assert_same(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        for each, other in zip(mine, theirs, strict=True):
            assert_array_equal(each, other, strict=True)


def test_an_epoch_visits_each_sample_once_with_its_label():
    inputs, labels = map(np.concatenate, zip(*epoch([]), strict=True))
    assert sorted(labels) == list(range(45))
    assert_array_equal(inputs, PIXELS[labels])
    assert [len(labels) for _, labels in epoch([])] == [7] * 6 + [3]


def test_the_order_follows_seed_and_epoch():
    orders = {tuple(epoch([], 45, seed, number)[0][1]) for seed in (0, 1) for number in (1, 2)}
    assert len(orders) == 4


@pytest.mark.parametrize("start", [1, 4, 6, 7])
def test_a_resumed_epoch_goes_on_with_the_same_values(augmentations, start):
    assert_same(epoch(augmentations, start=start), epoch(augmentations)[start:])


@pytest.mark.parametrize(
    "part", [lambda rows: range(rows // 2), lambda rows: range(rows // 3, rows), lambda _: range(0)]
)
def test_a_part_has_those_rows_of_the_whole_batch(augmentations, part):
    expected = [[each[part(len(each))] for each in batch] for batch in epoch(augmentations)]
    assert_same(epoch(augmentations, part=part), expected)


def test_blocks_and_threads_change_no_value(augmentations, monkeypatch):
    expected = epoch(augmentations)
    monkeypatch.setattr(batching, "GATHER_BYTES", 1)
    monkeypatch.setattr(prefetch, "WORTH_A_THREAD_SECONDS", -1)
    assert_same(epoch(augmentations), expected)


@pytest.mark.parametrize("size", [7, 99])
def test_specs_describe_the_first_batch(augmentations, size):
    first = epoch(augmentations, size)[0]
    specs = batch_specs(IMAGES, augmentations, size)
    assert [(each.shape, each.dtype) for each in first] == list(specs)
    assert all(each.flags.c_contiguous for each in first)


def test_augmenting_leaves_the_data_as_it_was(augmentations):
    epoch(augmentations)
    assert_array_equal(IMAGES.train.inputs, PIXELS)


def test_evaluation_batches_keep_the_order_given():
    found = [labels.tolist() for _, labels in batches(IMAGES.train, np.array([5, 1, 9]), 2)]
    assert found == [[5, 1], [9]]


class Watched(Column):
    """Large samples, so that each batch is a block of its own."""

    def __init__(self, pause=0.0):
        super().__init__((10, batching.GATHER_BYTES), np.dtype(np.uint8))
        self.pause, self.threads = pause, []
        self.reached = [threading.Event() for _ in range(10)]

    def read(self, rows):
        time.sleep(self.pause)
        self.threads.append(threading.current_thread())
        self.reached[rows[0]].set()
        if rows[0] == 8:
            raise UsageError("the ninth is broken")
        return np.zeros((len(rows), *self.shape[1:]), np.uint8)


def test_slow_batches_are_made_ahead_but_not_without_end():
    column = Watched(pause=2 * prefetch.WORTH_A_THREAD_SECONDS)
    made = batches(Split(column), np.arange(10), 1)
    for _ in range(3):
        next(made)
    assert column.reached[2 + prefetch.JOBS_AHEAD].wait(30)
    assert not column.reached[3 + prefetch.JOBS_AHEAD].is_set()
    for _ in range(5):
        next(made)
    with pytest.raises(UsageError, match="ninth"):
        next(made)
    assert not column.threads[-1].is_alive()


def test_quick_batches_are_made_in_the_callers_thread(monkeypatch):
    monkeypatch.setattr(prefetch, "WORTH_A_THREAD_SECONDS", 1e9)
    column = Watched()
    assert len(list(batches(Split(column), np.arange(8), 1))) == 8
    assert set(column.threads) == {threading.current_thread()}
