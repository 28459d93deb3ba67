"""Random programs against float64 NumPy, on the GPU or its emulation."""

from itertools import islice

import pytest

from mstrain import context
from mstrain.core import executor
from tests import differential
from tests.backends.gpu.checks import FEW_THREADS


@pytest.mark.parametrize("family", differential.FAMILIES)
def test_every_element_is_within_its_bound(gpu, family, monkeypatch):
    context.set_context(mode=context.GRAPH_MODE)
    monkeypatch.setattr(executor, "_active", gpu(threads=FEW_THREADS))
    for case in islice(differential.cases_of(family, 0), 2):
        differential.assert_within_bounds(case, differential.run_as_cell(case))
