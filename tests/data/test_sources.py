"""The packaged and made-up data, and what every source shares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from mstrain.data import Dataset, Digits, Random, Source, Split
from mstrain.data.splits import hold_out
from mstrain.errors import UsageError
from tests.data.helpers import assert_same_split, stored


def test_digits_are_the_published_ones():
    data = Digits().load(0)
    assert (len(data.train), len(data.eval), data.classes, data.full_scale) == (1437, 360, 10, 16)
    counts = np.bincount(np.concatenate([data.train.labels, data.eval.labels]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert data.eval.inputs[0, 0, 0].tolist() == [0, 0, 5, 13, 9, 1, 0, 0]


def test_a_network_trained_on_digits_reads_arrays_and_pictures(tmp_path):
    data = Digits().load(0)
    np.savez(tmp_path / "flat.npz", x=data.eval.inputs.reshape(-1, 64) * 1.0, y=data.eval.labels)
    assert_same_split(Digits().read(tmp_path / "flat.npz", stored(data)), data.eval)
    (tmp_path / "drawn" / "7").mkdir(parents=True)
    shades = np.rint(data.eval.inputs[0, 0] * (255 / 16)).astype(np.uint8)
    Image.fromarray(shades).save(tmp_path / "drawn" / "7" / "a.png")
    drawn = Digits().read(tmp_path / "drawn", stored(data))
    assert_array_equal(drawn.inputs[:], data.eval.inputs[:1])
    assert drawn.labels.tolist() == [7]


def test_random_data_follows_the_seed():
    first, again, other = (Random(500, (4,), classes=3).load(seed).train for seed in (1, 1, 2))
    assert_same_split(first, again)
    assert not np.array_equal(first.inputs, other.inputs)
    assert (first.inputs.std(), set(first.labels)) == (pytest.approx(1, abs=0.1), {0, 1, 2})
    assert Random(5, (4,), label_shape=(2,)).load(0).train.labels.shape == (5, 2)
    assert Random(5, (4,), vocabulary=9).load(0).train.labels.shape == (5, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Random(5, (4,)), "exactly one"),
        (lambda: Random(10**9, (10**9,), classes=2), "over the limit"),
        (lambda: Random(5, (4,), vocabulary=10**10), "classes are over the limit"),
        (lambda: Split(np.ones((3, 2)), [1, 2]), "3 inputs but 2 labels"),
        (lambda: Split(np.ones((0, 2))), "no samples"),
        (lambda: Split([[1.0], [1e300]]), "sample 2 has NaN or infinity in its inputs"),
        (lambda: Split([[1], [2]], np.float32([0, np.nan])), "sample 2 has NaN.*labels"),
        (lambda: Dataset(Split([[1]], [3]), classes=3), "labels go from 0 to 2"),
        (lambda: Dataset(Split([[1]]), Split([[1, 2]])), "an evaluation sample is"),
        (lambda: Dataset(Split([[1]], [0]), classes=2, class_names=("a",)), "1 names"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


class Plugin(Source):
    def load(self, seed):
        return Dataset(Split(np.eye(3), [-1.0, 0.0, 1.0]), label_scale=(10, 2))


def test_a_plugin_needs_only_load(tmp_path):
    fitted = stored(Plugin().load_for(0, wants_classes=False))
    np.savez(tmp_path / "new.npz", x=np.eye(3), y=[8, 10, 14])
    assert_allclose(Plugin().read_labelled(tmp_path / "new.npz", fitted).labels, [-1, 0, 2])
    (tmp_path / "new.csv").touch()
    with pytest.raises(UsageError, match="this network takes arrays"):
        Plugin().read(tmp_path / "new.csv", fitted)


def test_every_class_gives_its_share_and_keeps_a_sample():
    classes = np.repeat([0, 1, 2, 3], [100, 1, 49, 50])
    train, held = hold_out(200, 0.2, classes)
    assert sorted([*train, *held]) == list(range(200))
    assert np.bincount(classes[held]).tolist() == [20, 0, 10, 10]
    assert set(classes[hold_out(200, 0.999, classes)[0]]) == {0, 1, 2, 3}


@pytest.mark.parametrize(("samples", "fraction", "count"), [(1, 0.5, 0), (2, 0.1, 1), (9, 0, 0)])
def test_few_samples_are_held_out_sensibly(samples, fraction, count):
    assert len(hold_out(samples, fraction)[1]) == count
