from itertools import product

import numpy as np
import pytest

from mstrain import nn, ops
from mstrain.backends.cpu.rewrites import winograd
from mstrain.core import Tensor, executor
from mstrain.core import primitives as p
from mstrain.core.dtypes import float16, float64
from mstrain.core.executor import ReferenceExecutor
from tests.compiling import assert_matches_reference, compiled, kernels_of, normal

SAME = ((1, 1), (1, 1))


def all_passes(geometry):
    def passes(x, w, y):
        return (
            p.conv(x, w, geometry=geometry),
            p.conv_input_grad(y, w, geometry=geometry, shape=x.shape),
            p.conv_weight_grad(x, y, geometry=geometry, shape=w.shape),
        )

    return passes


@pytest.mark.parametrize(("taps", "stride"), list(product(range(1, 8), [1, 2, 3])))
def test_every_scheme_is_the_convolution(taps, stride, monkeypatch):
    monkeypatch.setattr(executor, "_active", ReferenceExecutor())
    for before, after in (0, 0), (1, 2), (taps, 0):
        geometry = p.Geometry((stride, 1), ((before, after), (1, 1)))
        image, weight = (2, 3, 14, 5), (4, 3, taps, 3)
        shapes = image, weight, geometry.output_shape(image, weight)
        x, w, y = (Tensor(normal(*shape, dtype=float64)) for shape in shapes)
        expected = [each.asnumpy() for each in all_passes(geometry)(x, w, y)]
        across = [winograd.schemes_along(3, 1, 1, backward)[-1] for backward in (False, True)]
        for down in winograd.schemes_along(taps, stride, before, False):
            found = winograd.convolve(x, w, (down, across[0]), y.shape)
            np.testing.assert_allclose(found.asnumpy(), expected[0], atol=1e-11)
        for down in winograd.schemes_along(taps, stride, before, True):
            found = winograd.convolve_back(y, w, (down, across[1]), image)
            np.testing.assert_allclose(found.asnumpy(), expected[1], atol=1e-11)
            found = winograd.weight_grad(x, y, (down, across[1]))
            np.testing.assert_allclose(found.asnumpy(), expected[2], atol=1e-11)


@pytest.mark.parametrize(
    ("image", "weight", "geometry"),
    [
        ((16, 32, 16, 16), (32, 32, 3, 3), p.Geometry(padding=SAME)),
        ((7, 100, 14, 13), (72, 100, 3, 3), p.Geometry(padding=SAME)),
        ((16, 256, 4, 4), (128, 256, 3, 3), p.Geometry(padding=SAME)),
        ((6, 32, 20, 20), (48, 32, 5, 5), p.Geometry(padding=((2, 2), (2, 2)))),
        ((12, 128, 32, 32), (128, 128, 3, 3), p.Geometry((2, 2), SAME)),
    ],
)
def test_float32_stays_close_to_float64(image, weight, geometry):
    # Like activations, the input is far from zero on average, which is the harder case.
    arrays = abs(normal(*image)), normal(*weight), normal(*geometry.output_shape(image, weight))
    passes = all_passes(geometry)
    assert sum("transform" in kernel.ops for kernel in kernels_of(passes, *arrays)) == 8
    exact = compiled(passes, *(x.astype(float64) for x in arrays), executor=ReferenceExecutor())
    for found, expected in zip(compiled(passes, *arrays), exact, strict=True):
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert error < 5e-6


def test_float16_overflows_only_where_the_result_does():
    """These inputs are near the largest float16, so their transforms are well beyond it."""
    x = (np.sign(normal(16, 32, 16, 16)) * 60_000).astype(float16)
    w = (normal(32, 32, 3, 3) / 40).astype(float16)

    def conv(x, w):
        return p.conv(x, w, geometry=p.Geometry(padding=SAME))

    assert any("transform" in kernel.ops for kernel in kernels_of(conv, x, w))
    assert 0 < np.isinf(compiled(conv, x, w)[0]).mean() < 0.05
    assert_matches_reference(conv, x, w)


def test_an_outlier_among_features_reaches_its_neighbours_only_by_the_documented_bound():
    x, w = normal(4, 64, 30, 30), normal(64, 64, 3, 3) / 24

    def conv(x, w):
        return p.conv(x, w, geometry=p.Geometry())

    (clean,) = compiled(conv, x, w)
    for position in range(12, 16):
        spiked = x.copy()
        spiked[:, :, position, position] = -9999
        (found,) = compiled(conv, spiked, w)
        moved, window = np.abs(found - clean), slice(position - 2, position + 1)
        largest = moved[:, :, window, window].max()
        moved[:, :, window, window] = 0
        assert 0 < moved.max() < 1e-5 * largest
        assert not moved[:, :, position + 5 :].any()


def test_only_convolutions_of_raw_data_are_direct(mode, monkeypatch):
    seen, infer = [], p.conv.infer
    monkeypatch.setitem(
        vars(p.conv),
        "infer",
        lambda *xs, geometry: seen.append(geometry) or infer(*xs, geometry=geometry),
    )
    network = nn.SequentialCell(
        nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Conv2d(3, 3, 3, 2)
    )
    optimizer = nn.SGD(network.trainable_params(), 0.1)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer).set_train()
    for _ in range(2):  # trained weights stem from products, yet leave the data raw
        step(Tensor(normal(2, 2, 8, 8)), ops.zeros((2, 3, 1, 1)))
    assert {(each.stride, each.direct) for each in seen} == {((1, 1), True), ((2, 2), False)}


def test_nan_in_one_group_of_raw_data_stays_in_that_group(mode):
    x = normal(2, 16, 9, 9)
    x[:, 0] = np.nan
    y = ops.conv2d(Tensor(x), Tensor(normal(16, 2, 3, 3)), groups=8).asnumpy()
    assert np.isnan(y[:, :2]).all()
    assert np.isfinite(y[:, 2:]).all()
