"""What graph mode accepts and returns, and when it compiles."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from mstrain import Parameter, Tensor, float16, float32, nn, runtime
from mstrain.core import executor
from mstrain.core.shapes import Spec
from mstrain.errors import TraceError
from mstrain.runtime import graph_cache

Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    x: Tensor
    label: str


class Calls(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_only_new_shapes_and_dtypes_compile(graph_mode):
    double = Calls(lambda x: x * 2)
    assert [double(Tensor(value)).tolist() for value in ([1.0], [4.0])] == [[2.0], [8.0]]
    assert double.graph_cache.builds == 1
    assert double(Tensor([1.0, 2.0])).tolist() == [2.0, 4.0]
    assert double(Tensor([1.0], float16)).dtype == float16
    assert double(Tensor([5.0])).tolist() == [10.0]
    assert double.graph_cache.builds == 3


def test_nested_arguments_and_results(mode):
    def mix(batch, extras, *, scale):
        total = (batch.x + extras["pair"].second[0]) * scale
        return {"all": [total, None, batch.label], "pair": Pair(batch.x, 3), "b": Batch(total, "")}

    cell = Calls(mix)
    for value in 1.0, 2.0:
        extras = {"pair": Pair("unused", [np.float32([value * 10])])}
        result = cell(Batch(Tensor([value]), "name"), extras, scale=Tensor(2.0))
        assert result["all"][0].tolist() == result["b"].x.tolist() == [value * 22]
        assert result["all"][1:] == [None, "name"]
        assert (result["pair"].first.tolist(), result["pair"].second) == ([value], 3)
        result["all"].clear()
    assert cell.graph_cache.builds == (mode == "graph")


def test_constants_are_keyed_by_type_and_bits(mode):
    times = Calls(lambda x, factor: x * factor)
    flag = Tensor([True])
    assert [times(flag, one).dtype.name for one in (1, 1.0)] == ["int64", "float32"]
    zeros = [times(Tensor([1.0]), zero).asnumpy() for zero in (0.0, -0.0)]
    assert np.signbit(zeros).tolist() == [[False], [True]]
    describe = Calls(lambda x, flag: (x, repr(flag)))
    assert [describe(flag, one)[1] for one in (1, True)] == ["1", "True"]


def test_nan_is_one_constant(graph_mode):
    times = Calls(lambda x, factor: x * factor)
    assert all(np.isnan(times(Tensor(1.0), float("nan")).item()) for _ in range(2))
    assert times.graph_cache.builds == 1


def test_an_array_is_read_at_the_call(mode):
    same, array = Calls(lambda x: x), np.float32([1, 2])
    first = same(array)
    array[:] = 7
    assert (first.tolist(), same(array).tolist()) == ([1, 2], [7, 7])


def test_a_parameter_argument_stays_a_variable(mode):
    bump = Calls(lambda variable: variable.set_data(variable + 1))
    first, second = Parameter(0.0), Parameter(10.0)
    assert [float(bump(each)) for each in (first, second, first)] == [1, 11, 2]
    assert (float(first), float(second)) == (2, 11)


def test_a_graph_follows_swapped_parameters(mode):
    bump = Calls(lambda variable: variable.set_data(variable + 1))
    first, second = Parameter([0.0]), Parameter([10.0])
    bump(first)
    first.swap(second)
    bump(first)
    assert (first.peek().tolist(), second.peek().tolist()) == ([11], [1])


def test_a_result_is_never_overwritten(mode):
    class Counter(nn.Cell):
        def __init__(self):
            super().__init__()
            self.count = Parameter([0.0])

        def construct(self, x):
            self.count += x
            return self.count, x * 2

    counter = Counter()
    results = [counter(Tensor([value])) for value in (1.0, 2.0, 3.0)]
    assert [(count.item(), x.item()) for count, x in results] == [(1, 2), (3, 4), (6, 6)]


def test_compile_builds_the_graph_and_runs_nothing(graph_mode):
    count = Parameter(0.0)
    cell = Calls(lambda x: count.set_data(count + x))
    cell.compile(Tensor(1.0))
    assert (float(count), cell.graph_cache.builds) == (0, 1)
    assert (float(cell(Tensor(2.0))), cell.graph_cache.builds) == (2, 1)


def test_another_executor_gets_its_own_programs(graph_mode, monkeypatch):
    double = Calls(lambda x: x * 2)
    double(Tensor(1.0))
    monkeypatch.setattr(executor, "_active", executor.ReferenceExecutor())
    assert (float(double(Tensor(2.0))), double.graph_cache.builds) == (4, 2)


def test_a_copy_of_a_cell_does_not_run_the_original(graph_mode):
    dense, x = nn.Dense(1, 1, has_bias=False), Tensor([[1.0]])
    before = dense(x).item()
    clone = copy.deepcopy(dense)
    clone.weight.set_data([[5.0]])
    assert (clone(x).item(), dense(x).item()) == (5, before)


def test_endless_recompiling_warns(graph_mode, monkeypatch):
    monkeypatch.setattr(graph_cache, "SUSPICIOUSLY_MANY_BUILDS", 4)
    tagged, x = Calls(lambda x, tag: x), Tensor(1.0)
    for tag in 0, 1, 2, 2, 1:
        tagged(x, tag)
    with pytest.warns(UserWarning, match="compiled 4 times"):
        tagged(x, 3)


@pytest.mark.parametrize(("limit", "builds"), [(256, range(65, 66)), (64, range(68, 85))])
def test_a_cycle_of_shapes_is_not_rebuilt_every_epoch(limit, builds, graph_mode, monkeypatch):
    monkeypatch.setattr(graph_cache, "MOST_SIGNATURES", limit)
    monkeypatch.setattr(executor, "_active", executor.ReferenceExecutor())
    double = Calls(lambda x: x * 2)
    for length in [*range(1, 66)] * 4:
        double(np.ones(length))
    assert double.graph_cache.builds in builds


def test_graph_of_takes_specs_and_tensors():
    dense = nn.Dense(3, 2)
    graph = runtime.graph_of(lambda x, y: dense(x) + y, Spec((4, 3), float32), Tensor([1.0, 2.0]))
    assert [node.shape for node in graph.inputs + graph.outputs] == [(4, 3), (2,), (4, 2)]
    assert set(graph.reads) == {dense.weight, dense.bias}


def test_a_tensor_that_escapes_its_trace_has_no_values(graph_mode):
    later = Calls(lambda x: lambda: x)(Tensor(1.0))
    with pytest.raises(TraceError, match="kept from inside a compiled function"):
        later().asnumpy()
