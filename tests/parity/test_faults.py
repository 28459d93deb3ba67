"""Planted faults are caught, at the right step, phase and cell."""

from dataclasses import replace

import numpy as np
import pytest

from mstrain.backends.cpu import executor as cpu
from mstrain.backends.cpu.runtime.executable import executable_of_plan
from mstrain.backends.cpu.runtime.program import CpuProgram
from mstrain.compiler import make_plan
from mstrain.compiler.kernel import Body
from mstrain.core import Tensor, primitives
from mstrain.core.dtypes import float32
from mstrain.parity.checks.tolerances import Tolerances
from tests.parity.experiments import DENSE, RESNET, location_of, verdict_of

FAULTS = {
    "forward": (1, "forward"),
    "gradient": (1, "gradient"),
    "detached": (1, "gradient"),
    "from step 4": (4, "forward"),
    "eval": (1, "eval"),
    "nan": (1, "forward"),
    "dtype": (1, "forward"),
}
IN_RESNET = ["forward", "gradient", "from step 4", "eval", "nan"]


@pytest.mark.parametrize("kind", ["graph-vs-pynative", "graph-vs-reference"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_cell_is_named(fault, kind):
    verdict = verdict_of(DENSE, f"network.odd.fault={fault}", kind=kind)
    assert location_of(verdict) == (*FAULTS[fault], "odd")
    assert verdict.same_dtypes == (fault != "dtype")


@pytest.mark.parametrize("fault", IN_RESNET)
def test_a_faulty_cell_is_named_inside_resnet20(fault):
    verdict = verdict_of(RESNET, f"network.fault={fault}")
    assert location_of(verdict) == (*FAULTS[fault], "layer2.1.bn1.1")


def test_the_error_is_the_size_of_the_fault_and_no_other_cell_is_blamed():
    verdict = verdict_of(DENSE, "network.odd.fault=forward")
    check = verdict.divergence.check
    assert check.error == pytest.approx(0.005, rel=0.01)
    assert check.values[0] == pytest.approx(check.values[1] * 1.005, rel=1e-6)
    assert {cell for (cell, _), each in verdict.worst.items() if not each.passed} == {"odd"}


@pytest.mark.parametrize("extra", ["train.clip_norm=0.01", "train.micro_batches=2"])
def test_a_wrong_gradient_is_named_whatever_follows_it(extra):
    assert location_of(verdict_of(DENSE, "network.odd.fault=gradient", extra)) == (
        1,
        "gradient",
        "odd",
    )


def test_a_wrong_gradient_is_named_under_a_second_derivative():
    layers = [{"type": "Dense", "out_channels": 8}, "Tanh", {"type": "Faulty", "fault": "gradient"}]
    config = DENSE | {
        "data": {"type": "random", "samples": 32, "input_shape": [3], "label_shape": [3]},
        "network": {"type": "InputGradient", "network": [*layers, "Dense"]},
        "loss": "MSELoss",
    }
    assert location_of(verdict_of(config)) == (1, "gradient", "network.2")


@pytest.mark.parametrize("amp", ["O0", "O2"])
def test_nan_on_both_sides_fails(amp):
    overrides = "network.odd.fault=nan", "network.odd.everywhere=true", f"amp={amp}"
    assert location_of(verdict_of(DENSE, *overrides)) == (1, "forward", "odd")


def test_nan_on_one_side_is_not_excused_as_an_overflow():
    verdict = verdict_of(DENSE, "network.odd.fault=nan", "amp=O2")
    assert (location_of(verdict), verdict.steps) == ((1, "forward", "odd"), 1)


@pytest.mark.parametrize(("config", "cell"), [(DENSE, "last"), (RESNET, "layer2.1.conv2")])
def test_an_update_that_is_off_by_a_percent_is_named(config, cell):
    overrides = "optimizer.type=FaultyMomentum", f"optimizer.weight={cell}.weight"
    verdict = verdict_of(config, *overrides)
    assert location_of(verdict) == (1, "update", cell)
    assert verdict.divergence.tensor == f"{cell}.weight"


def test_a_wrong_gradient_in_both_modes_shows_against_the_finite_difference():
    overrides = "network.odd.fault=gradient", "network.odd.everywhere=true"
    assert verdict_of(DENSE, *overrides).passed
    verdict = verdict_of(DENSE, *overrides, kind="graph-vs-reference")
    assert location_of(verdict) == (1, "gradient", "odd")
    assert verdict.divergence.check.error == pytest.approx(0.005, rel=0.01)


def test_a_wrong_gradient_rule_shows_against_the_finite_difference(monkeypatch):
    monkeypatch.setattr(primitives.tanh, "derivatives", (lambda g, y, x: g * (1.0001 - y * y),))
    assert location_of(verdict_of(DENSE, kind="graph-vs-reference")) == (1, "gradient", "act")


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 0.0002), ("float16", 0.01), ("bfloat16", 0.08)]
)
@pytest.mark.parametrize("fault", ["forward", "gradient"])
def test_the_smallest_faults_that_the_docs_promise(fault, dtype, size):
    amp = "amp=O0" if dtype == "float32" else f"amp={{level: O2, dtype: {dtype}}}"
    verdict = verdict_of(
        DENSE, f"network.odd={{type: FaultyDense, fault: {fault}, size: {size}}}", amp
    )
    assert location_of(verdict) == (1, fault, "odd")


def test_the_smallest_faults_in_an_update_and_in_a_shared_gradient():
    overrides = "optimizer.type=FaultyMomentum", "optimizer.weight=last.weight"
    assert location_of(verdict_of(DENSE, *overrides, "optimizer.size=0.0002")) == (
        1,
        "update",
        "last",
    )
    shared = "network.odd={fault: gradient, everywhere: true, size: 1e-5}"
    assert location_of(verdict_of(DENSE, shared, kind="graph-vs-reference")) == (
        1,
        "gradient",
        "odd",
    )


def test_the_tolerances_can_be_overridden():
    fault = "network.odd.fault=forward"
    assert verdict_of(DENSE, fault, tolerances=Tolerances(rtol=0.1)).passed
    assert verdict_of(DENSE, fault, tolerances=Tolerances(atol=0.1)).passed
    assert not verdict_of(DENSE, tolerances=Tolerances(rtol=0.0)).passed


def test_a_wrong_batch_among_the_steps_of_one_call_is_found(monkeypatch):
    repeated = CpuProgram.repeated

    def stuck_at_second_batch(program, inputs, times):
        return repeated(program, [each[np.minimum(range(times), 1)] for each in inputs], times)

    monkeypatch.setattr(CpuProgram, "repeated", stuck_at_second_batch)
    verdict = verdict_of(DENSE)
    assert location_of(verdict) == (3, "forward", "loss")
    assert list(verdict.as_json()["first_divergence"]["values"]) == ["in one call", "step by step"]


def test_a_wrong_state_after_the_steps_of_one_call_is_found(monkeypatch):
    repeated = CpuProgram.repeated

    def one_step_too_many(program, inputs, times):
        outputs = repeated(program, inputs, times)
        program([each[-1] for each in inputs])
        return outputs

    monkeypatch.setattr(CpuProgram, "repeated", one_step_too_many)
    verdict = verdict_of(DENSE, steps=3)
    assert location_of(verdict)[0] == 3
    assert verdict.max_error > 0.01


def plant_in_kernel(monkeypatch, cell, backward, only_as_run):
    """Make one kernel that works for the cell store 1% too much. Returns the cells fused in it.

    With `only_as_run`, the fault goes with the kernel's exact code in the step as a run compiles
    it, which comes first. Hooks change that code, and so hide the fault from the checks of cells.
    """
    planted, cells = [], set()

    def suits(kernel):
        origins = {(node.origin.cell, node.origin.backward) for node in kernel.nodes}
        fused = len({name for name, _ in origins}) > 1
        return fused and (cell, backward) in origins and not kernel.call

    def code_of(kernel):
        return kernel.extents, kernel.signature().body

    def spoilt(kernel, kept):
        body, places = Body(), []
        for op, dtype, args, attribute in kernel.body:
            args = [places[arg] for arg in args]
            if op == "store" and dtype == float32 and attribute.buffer not in kept:
                args[0] = body.add("mul", dtype, args[0], body.constant(1.01, dtype))
            places.append(body.add(op, dtype, *args, attribute=attribute))
        cells.update(node.origin.cell for node in kernel.nodes)
        return replace(kernel, body=tuple(body.instructions))

    def faulty_executable(graph, target, *strides):
        """Made afresh, so that the fault never reaches the cache of whole programs."""
        plan = make_plan(graph, target, *strides)
        if (kernel := next(filter(suits, plan.kernels), None)) and graph.writes:
            planted.append(code_of(kernel))
            if not only_as_run or planted[-1] == planted[0]:
                variables = {placed.buffer for placed in plan.variables.values()}
                plan.kernels[plan.kernels.index(kernel)] = spoilt(kernel, variables)
        return executable_of_plan(plan, graph, target)

    monkeypatch.setattr(cpu, "executable_for", faulty_executable)
    return cells


@pytest.mark.parametrize(
    ("config", "cell", "phase", "only_as_run"),
    [
        (DENSE, "act", "forward", False),
        (DENSE, "act", "forward", True),
        (DENSE, "act", "gradient", False),
        (DENSE, "act", "gradient", True),
        (RESNET, "layer2.2", "forward", False),
        (RESNET, "layer2.2", "gradient", True),
    ],
)
def test_a_fault_in_one_fused_kernel_is_named(monkeypatch, config, cell, phase, only_as_run):
    fused = plant_in_kernel(monkeypatch, cell, phase == "gradient", only_as_run)
    verdict = verdict_of(config)
    step, found_phase, found_cell = location_of(verdict)
    assert (step, found_phase) == (1, phase)
    assert found_cell in fused


def on_arrays(tmp_path, inputs, *cells):
    np.savez(tmp_path / "d.npz", x=inputs.astype(float32), y=np.arange(len(inputs)) % 3)
    data = {"type": "arrays", "path": str(tmp_path / "d.npz"), "batch_size": len(inputs) // 2}
    return DENSE | {"data": data, "network": [*cells, "Flatten", "Dense"], "train": {"steps": 1}}


def test_an_outlier_does_not_hide_an_error_beside_it(tmp_path, monkeypatch):
    images = np.random.default_rng(0).normal(size=(8, 64, 22, 22))
    images[:, :, 15, 15] = -9999
    conv = {"name": "conv", "type": "Conv2d", "out_channels": 64, "kernel_size": 3}
    config = on_arrays(tmp_path, images, conv, "Tanh")
    assert verdict_of(config, kind="graph-vs-reference").passed
    monkeypatch.setattr(Tensor, "is_feature", True)  # sends raw data through Winograd
    assert location_of(verdict_of(config, kind="graph-vs-reference")) == (1, "forward", "conv")


@pytest.mark.parametrize("drift", [1e-4, 4e-7])
def test_a_mean_that_drifts_on_timestamps_is_blamed_on_its_own_cell(tmp_path, drift):
    times = np.random.default_rng(0).normal(1.7e9, 1000, (4000, 4))
    config = on_arrays(tmp_path, times, {"name": "scaler", "type": "Scaler", "drift": drift})
    assert location_of(verdict_of(config, kind="graph-vs-reference")) == (1, "forward", "scaler")


def test_batch_norm_of_timestamps_agrees_with_the_reference(tmp_path):
    times = np.random.default_rng(0).normal(1.7e9, 1000, (40_000, 4))
    assert verdict_of(on_arrays(tmp_path, times, "BatchNorm1d"), kind="graph-vs-reference").passed


def test_only_a_pass_of_graph_vs_pynative_says_what_it_cannot_see():
    (note,) = verdict_of(DENSE, steps=1).notes
    assert "share kernels" in note
    assert not verdict_of(DENSE, "network.odd.fault=forward").notes
