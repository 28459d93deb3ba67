import numpy as np
import pytest

from mstrain import Tensor, float32, nn, ops
from tests import formulas
from tests.formula_checks import assert_float32_close, normal


@pytest.mark.parametrize("size", [4, 5, 6])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (2, 1), (3, 2), (4, 3)])
def test_same_gives_the_size_over_the_stride_rounded_up(size, kernel, stride):
    x, side = ops.ones((1, 1, size, size)), -(-size // stride)
    assert nn.Conv2d(1, 1, kernel, stride)(x).shape == (1, 1, side, side)
    means = nn.AvgPool2d(kernel, stride, "same")(x)
    assert_float32_close(means, np.ones((1, 1, side, side)))  # the padding does not count


@pytest.mark.parametrize(
    ("pad_mode", "kernel", "first", "size"),
    [
        ("same", 4, 1, (6, 8)),
        ("same", 3, 0, (6, 8)),
        ("valid", 3, 0, (7, 9)),
        ("valid", 1, 0, (6, 8)),
    ],
)
def test_pad_modes_of_the_transposed_convolution(pad_mode, kernel, first, size):
    cell, x = nn.Conv2dTranspose(2, 3, kernel, 2, pad_mode), normal(1, 2, 3, 4)
    expected = formulas.transposed_conv(x, cell.weight.asnumpy(), 2, first, size)
    assert_float32_close(cell(Tensor(x, float32)), expected)


def test_a_grouped_transposed_convolution_is_the_adjoint_of_the_convolution():
    x, y, weight = normal(1, 4, 6, 6), normal(1, 6, 3, 3), normal(6, 2, 3, 3)
    forward = formulas.conv(x, weight, (2, 2), ((0, 1), (0, 1)))
    back = ops.conv_transpose2d(Tensor(y), Tensor(weight), stride=2, groups=2, pad_mode="same")
    assert (back.asnumpy() * x).sum() == pytest.approx((forward * y).sum())


def test_the_first_of_equal_maxima_takes_the_gradient(mode):
    gradient = ops.grad(nn.MaxPool2d(2, 2))(ops.ones((1, 1, 2, 2)))
    assert gradient.tolist() == [[[[1, 0], [0, 0]]]]


def test_ceil_mode_adds_no_window_that_holds_only_padding():
    x = Tensor([[[1.0, 2.0, 3.0, 4.0, 5.0]]])
    assert nn.MaxPool1d(2, 2, ceil_mode=True)(x).tolist() == [[[2, 4, 5]]]
    assert nn.MaxPool1d(2, 2, "pad", 1, ceil_mode=True)(x).tolist() == [[[1, 3, 5]]]


def test_padding_can_be_left_out_of_a_mean():
    pool = nn.AvgPool1d(2, 2, "pad", 1, count_include_pad=False)
    assert pool(Tensor([[[1.0, 2.0, 4.0, 8.0]]])).tolist() == [[[1, 3, 8]]]


@pytest.mark.parametrize("stride", [1, 2])
def test_wide_windows_give_their_mean_and_their_first_maximum(stride, mode):
    x = np.random.default_rng(0).integers(6, size=(1, 1, 13, 15)).astype(float32)  # full of ties
    padded = np.pad(x[0, 0], 3, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (9, 7))[::stride, ::stride]
    means = nn.AvgPool2d((9, 7), stride, "pad", 3, count_include_pad=False)(Tensor(x))
    assert_float32_close(means[0, 0], np.nanmean(windows, (2, 3)))
    wins = np.zeros_like(padded)
    for row, column in np.ndindex(windows.shape[:2]):
        down, across = divmod(np.nanargmax(windows[row, column]), 7)
        wins[row * stride + down, column * stride + across] += 1
    gradient = ops.grad(nn.MaxPool2d((9, 7), stride, "pad", 3))(Tensor(x))
    assert gradient[0, 0].tolist() == wins[3:-3, 3:-3].tolist()
