"""Overwriting part of a parameter, as a key-value cache does."""

import numpy as np
import pytest

from mstrain import Parameter, Tensor, ops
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
