import pytest

import mstrain as ms
from tests.backends.gpu.checks import assert_nvrtc_takes_what_ran
from tests.compiling import assert_close, graph_of
from tests.loop_cases import ARRAYS, CASES, eagerly, with_gradients


@pytest.mark.parametrize("name", ["backwards_with_a_swap", "data_count", "nested"])
def test_loops_and_branches_give_pynatives_values_in_every_call(gpu, name):
    function = with_gradients(CASES[name])
    program = gpu().compile(graph_of(function, ARRAYS))
    for sign in 1, -1, 0.5:  # the second call would be captured, and the third replayed
        arrays = [sign * each for each in ARRAYS]
        expected = eagerly(function, *arrays)
        ms.set_seed(0)
        for found, wanted in zip(program(arrays), expected, strict=True):
            assert_close(found.host(), wanted, 1e-4)
    assert_nvrtc_takes_what_ran()
