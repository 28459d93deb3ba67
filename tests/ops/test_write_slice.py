"""Overwriting part of a parameter, as a key-value cache does."""

import numpy as np
import pytest

from mstrain import Parameter, Tensor, ops
from mstrain.errors import ShapeError
from tests.formula_checks import Calling, normal


@pytest.mark.parametrize("start", [-1, 0, 2, 4, 9])
def test_only_the_slice_changes_and_nothing_lands_outside(start, mode):
    before, values = normal(2, 5, 3).astype("f"), normal(2, 2, 3).astype("f")
    cache = Parameter(before, requires_grad=False)
    write = Calling(lambda values, start: ops.write_slice(cache, values, start, axis=1))
    result = write(Tensor(values), Tensor(start))
    expected = before.copy()
    for row in {start, start + 1} & set(range(5)):
        expected[:, row] = values[:, row - start]
    np.testing.assert_array_equal(result.asnumpy(), expected)
    np.testing.assert_array_equal(cache.asnumpy(), expected)


def test_what_was_read_before_keeps_its_values(mode):
    cache = Parameter(np.arange(4.0, dtype="f"), requires_grad=False)

    def change(values):
        before = cache.value()
        ops.write_slice(cache, values, 0)
        return ops.write_slice(cache, values, 1) - before

    assert Calling(change)(Tensor([7.0, 8.0])).tolist() == [7, 6, 6, 0]
    assert cache.tolist() == [7, 7, 8, 3]


def test_a_slice_that_does_not_fit_is_named():
    with pytest.raises(ShapeError, match=r"\(2, 3\) is no slice of \(4, 2\)"):
        ops.write_slice(Parameter(np.zeros((4, 2))), ops.ones((2, 3)), 0)
