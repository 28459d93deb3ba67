"""`interpolate` against values and gradients that were recorded from PyTorch 2.13."""

import json
from pathlib import Path

import numpy as np
import pytest

from mstrain import Tensor, ops
from mstrain.errors import ShapeError, UsageError
from tests.formula_checks import Calling

CASES = json.loads(Path(__file__).with_name("resizing.json").read_text())


def test_values_and_gradients_are_pytorchs(mode):
    def resized(x, arguments):
        y = ops.interpolate(x, **arguments)
        return (y * y).sum(), y

    def all_cases(*inputs):
        gradient = ops.grad(resized, has_aux=True)
        return [gradient(x, case["arguments"]) for x, case in zip(inputs, CASES, strict=True)]

    results = Calling(all_cases)(*(np.array(case["x"]) for case in CASES))
    for (gradient, (y,)), case in zip(results, CASES, strict=True):
        for found, name in (y, "y"), (gradient, "gradient"):
            np.testing.assert_allclose(
                found.asnumpy(), case[name], 0, 1e-8, err_msg=str(case["arguments"]), strict=True
            )


def test_nearest_keeps_the_class_numbers_of_a_mask():
    resized = ops.interpolate(Tensor(np.uint8([[[3, 250]]])), 3)
    assert (resized.dtype, resized.tolist()) == (np.uint8, [[[3, 3, 250]]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ({"scale_factor": 0.1}, "leaves nothing"),
        ({"scale_factor": (1, 2, 3)}, "a list of 2"),
        ({"size": 2, "mode": "linear"}, "1 spatial axes"),
        ({"size": 2, "align_corners": True}, "no meaning"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((ShapeError, UsageError), match=message):
        ops.interpolate(ops.ones((1, 1, 4, 4)), **arguments)
