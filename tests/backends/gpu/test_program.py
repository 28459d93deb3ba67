"""What a compiled step asks of the device, and what becomes of its inputs and outputs."""

import copy
import pickle

import numpy as np
import pytest

from mstrain import Parameter, Tensor, context, nn, ops
from mstrain.backends.gpu.runtime import device
from mstrain.core import executor
from mstrain.core import primitives as p
from mstrain.core.dispatch import External
from mstrain.core.shapes import Spec
from mstrain.errors import RunError
from tests.backends.gpu.checks import FEW_THREADS
from tests.backends.gpu.emulation.libraries import header_constants
from tests.compiling import compiled, graph_of, normal


def running_total(back_end, shape):
    total = Parameter(np.zeros(shape, np.float32))

    def add(x):
        total.set_data(total + x)
        return total.value(), total.max()

    return total, back_end.compile(graph_of(add, [np.empty(shape, np.float32)]))


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 64, 64)], ids=["small", "staged"])
def test_many_steps_in_flight_each_keep_their_own_batch_and_results(gpu, shape):
    total, program = running_total(gpu(), shape)
    batch, results = np.empty(shape, np.float32), []
    for step in range(device.MOST_TRANSFERS):
        batch[...] = step  # the caller may reuse its array at once
        outputs = program([batch])
        results += [(step, outputs)] * (step % 5 == 0)  # the others' memory is used again
    for step, (whole, largest) in results:
        np.testing.assert_array_equal(whole, np.full(shape, sum(range(step + 1))))
        assert largest.host() == sum(range(step + 1))
    assert (total.asnumpy() == sum(range(device.MOST_TRANSFERS))).all()


def test_a_step_is_one_replay_and_the_host_does_not_wait(emulated):
    context.set_context(mode=context.GRAPH_MODE, device_target="GPU")
    network = nn.WithLossCell(nn.Dense(8, 3), nn.CrossEntropyLoss())
    step = nn.TrainOneStepCell(network, nn.Adam(network.trainable_params()))
    batch = Tensor(normal(6, 8)), Tensor(np.arange(6) % 3)
    step(*batch), step(*batch)
    emulated.counts.clear()
    losses = [step(*batch) for _ in range(5)]
    asked = {kind: emulated.counts[kind] for kind in ("replays", "launches", "waits", "uploads")}
    assert asked == {"replays": 5, "launches": 0, "waits": 0, "uploads": 5 * len(batch)}
    first = float(losses[0])
    assert not executor.active().device._transfers[-1].done.done, "waited for later steps"
    assert first > float(losses[-1])


def test_the_host_runs_only_so_far_ahead(emulated):
    context.set_context(device_target="GPU")
    _, program = running_total(executor.active(), (3, 5))
    for _ in range(3 * device.MOST_TRANSFERS):
        program([normal(3, 5)])
    assert sum(pinned for _, pinned in emulated.blocks) <= device.MOST_TRANSFERS + 2


def test_a_variable_can_be_read_and_set_between_replays(gpu):
    values = normal(2, 3, 4, 5)
    total, program = running_total(gpu(), values.shape)
    for _ in range(3):
        program([values])
    kept = total.value()
    program([values])
    np.testing.assert_array_equal(kept.asnumpy(), values + values + values)
    total.set_data(values * 8)
    program([values])
    np.testing.assert_array_equal(total.asnumpy(), values * 8 + values)


def test_one_programs_outputs_feed_another_in_any_layout(gpu):
    x = normal(6, 40, 9)
    turned, small = compiled(lambda x: (x.transpose(2, 0, 1) + 1, x[0].T * 2), x, executor=gpu())
    assert not turned.is_row_major
    (found,) = compiled(lambda a, b: a - b[:, None], turned, small, executor=gpu())
    np.testing.assert_array_equal(found, x.transpose(2, 0, 1) + 1 - (x[0].T * 2)[:, None])


def test_empty_tensors_and_results_that_are_inputs(gpu):
    empty, x = np.zeros((0, 4), np.float32), normal(4, 3)
    program = gpu().compile(graph_of(lambda a, b: (a @ b, a.sum(0), b), [empty, x]))
    for _ in range(3):
        product, total, same = map(np.asarray, program([empty, x]))
        assert (product.shape, total.tolist(), same.tolist()) == ((0, 3), [0] * 4, x.tolist())


def test_hundreds_of_parameters_are_updated_in_a_few_launches(gpu):
    weights = [Parameter(np.full(1 + n % 7, n, np.float32)) for n in range(700)]

    def decay(rate):
        for weight in weights:
            weight.set_data(weight * rate)
        return rate

    arrays = [np.array(0.5, np.float32)]
    graph = graph_of(decay, arrays)
    assert len(gpu().explain(graph).kernels) <= 4
    gpu().compile(graph)(arrays)
    assert [weight.asnumpy()[-1] for weight in weights] == [n / 2 for n in range(700)]


def test_profiling_times_every_launch_and_leaves_variables_alone(gpu, monkeypatch):
    monkeypatch.setattr("mstrain.backends.gpu.executor.PROFILE_SECONDS", 0)
    weight, x = Parameter(normal(8, 8)), normal(8, 8)
    graph = graph_of(lambda x: weight.set_data(ops.relu(x @ weight)).sum(), [x])
    launches = gpu().explain(graph, profile_inputs=[x]).kernels
    assert len(launches) > 1
    assert all(launch.milliseconds > 0 for launch in launches)
    np.testing.assert_array_equal(weight.asnumpy(), normal(8, 8))


def test_runs_repeat_bit_for_bit(gpu):
    def spread(x, indices):
        return x.sum(0), x.T @ x, p.scatter_add(x, indices, axis=0, size=5)

    arrays = [normal(3000, 8), np.arange(3000) % 5]
    program = gpu(threads=8 * FEW_THREADS).compile(graph_of(spread, arrays))
    assert len({b"".join(out.host().tobytes() for out in program(arrays)) for _ in range(3)}) == 1


def test_an_external_operation_is_captured_with_flat_views(emulated):
    class Reverse(External):
        def infer(self, x):
            return Spec(x.shape, x.dtype)

        def reference(self, x):
            raise AssertionError("the program must call perform")

        def perform(self, x, result):
            assert x.shape == result.shape == (12,)
            stream = emulated.current[-1].ptr
            emulated.queue(stream, lambda: np.copyto(result._values, x._values[::-1]))

    context.set_context(device_target="GPU")
    reverse, x = Reverse("reverse"), normal(3, 4)
    program = executor.active().compile(graph_of(lambda x: reverse(x * 2) + 1, [x]))
    for scale in range(1, 4):
        np.testing.assert_array_equal(program([x * scale])[0], (x * scale * 2)[::-1, ::-1] + 1)
    assert emulated.counts["replays"] == 2


@pytest.mark.parametrize("relaxed", [False, True])
def test_float32_is_exact_and_repeatable_unless_the_context_says(emulated, relaxed):
    settings = {"tf32": True, "deterministic": False} if relaxed else {}
    context.set_context(device_target="GPU", **settings)
    x = Tensor(normal(2, 8, 6, 6))
    nn.Conv2d(8, 8, 3)(x @ x)
    compute_type = "CUBLAS_COMPUTE_32F_FAST_TF32" if relaxed else "CUBLAS_COMPUTE_32F"
    assert emulated.cublaslt.compute_types == {header_constants()[compute_type]}
    (shunned,) = emulated.cudnn.shunned
    assert ("TENSOR_CORE" in shunned) == ("NONDETERMINISTIC" in shunned) == (not relaxed)
    assert "WINOGRAD" not in shunned


def test_cudnn_convolves_raw_data_directly(emulated):
    context.set_context(device_target="GPU")
    nn.Conv2d(8, 8, 3)(Tensor(normal(2, 8, 6, 6)) / 255)
    (shunned,) = emulated.cudnn.shunned
    assert {"WINOGRAD", "FFT"} <= shunned


def test_running_out_of_memory_is_one_line_and_the_device_goes_on(emulated):
    context.set_context(device_target="GPU")
    x = Tensor(normal(1 << 14))
    with pytest.raises(RunError, match=r"^the GPU is out of memory: 1,024 MiB more[^\n]*$"):
        x[:, None] * x
    assert (x * 0).sum() == 0


def test_device_tensors_print_copy_and_pickle_as_their_values(emulated):
    context.set_context(device_target="GPU")
    x = Tensor([1.0, 2.0]) * 2
    assert "[2. 4.]" in repr(x)
    assert copy.deepcopy(x).tolist() == pickle.loads(pickle.dumps(x)).tolist() == [2, 4]


def test_pynative_sends_a_host_tensor_once_and_fetches_nothing_unasked(emulated):
    context.set_context(device_target="GPU")
    weight, back_end = Parameter(normal(4)), executor.active()
    mask = Tensor(normal(4))
    for _ in range(3):
        arrays = [weight.resident(), mask.resident()]
        weight.set_data(Tensor.wrap(back_end.run(p.mul, arrays, {}, weight.spec)))
    assert (emulated.counts["uploads"], emulated.counts["downloads"]) == (2, 0)
    np.testing.assert_array_equal(weight.asnumpy(), normal(4) * normal(4) * normal(4) * normal(4))
