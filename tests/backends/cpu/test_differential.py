"""Random programs against float64 NumPy, in both modes, over vector widths and thread counts."""

from dataclasses import replace

import pytest

from mstrain import context
from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.backends.cpu.machine import host
from mstrain.core import executor
from tests.differential import FAMILIES, assert_within_bounds, cases_of, run_as_cell

# Kernels are shaped by any feature that is switched on, but LLVM heeds the last mention. So the
# first of these has AVX-512's 16 lanes and masks everywhere, in instructions that the host has.
WIDE = replace(host(), features=f"+avx512f,+avx512bw,+avx512vl,{host().features}")
NARROW = replace(host(), cpu="x86-64", features="+sse2")
SETTINGS = {
    "host": (host(), 2, context.GRAPH_MODE),
    "pynative": (host(), 1, context.PYNATIVE_MODE),
    "16 lanes": (WIDE, 3, context.GRAPH_MODE),
    "4 lanes": (NARROW, 7, context.GRAPH_MODE),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_element_is_within_its_bound(family, setting, monkeypatch):
    machine, threads, mode = SETTINGS[setting]
    if machine != host() and not host().is_x86:
        pytest.skip("needs an x86 processor")
    context.set_context(mode=mode)
    monkeypatch.setattr(executor, "_active", CpuExecutor(machine, threads))
    for case in cases_of(family, list(SETTINGS).index(setting)):
        assert_within_bounds(case, run_as_cell(case))
