"""amp-vs-fp32 says where float16 runs out of range, and its advice mends that."""

import pytest

from tests.parity.experiments import DENSE, location_of, verdict_of


def against_float32(config, *overrides):
    return verdict_of(config, "amp=O2", *overrides, kind="amp-vs-fp32", steps=2)


@pytest.mark.parametrize(("scale", "problem"), [(1e-6, "underflow"), (1e9, "overflow")])
def test_the_suggested_loss_scale_mends_the_gradients(scale, problem):
    verdict = against_float32(DENSE, f"optimizer.loss_scale={scale}")
    assert not verdict.passed
    assert verdict.divergence.phase == "gradient"
    mended = against_float32(
        DENSE, f"optimizer.loss_scale={verdict.ranges['last', problem].loss_scale}"
    )
    assert (mended.passed, mended.ranges) == (True, {})


def test_float32_in_the_named_cells_mends_an_overflow():
    layers = [
        {"name": "first", "type": "Dense", "out_channels": 8},
        {"name": "up", "type": "Scale", "by": 60000},
        {"name": "down", "type": "Scale", "by": 1e-4},
        {"name": "last", "type": "Dense"},
    ]
    config = DENSE | {"network": layers}
    verdict = against_float32(config)
    assert location_of(verdict) == (1, "forward", "up")
    assert {(each.cell, each.loss_scale) for each in verdict.ranges.values()} == {
        ("up", None),
        ("down", None),
    }
    marks = [f"network.{cell}.to_float=float32" for cell, _ in verdict.ranges]
    assert against_float32(config, *marks).passed
