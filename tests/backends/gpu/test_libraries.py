"""NVIDIA's real libraries, as far as they work with no GPU."""

import ctypes
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from mstrain import context, models, nn, ops
from mstrain.backends.gpu import GpuTarget
from mstrain.backends.gpu.libraries import cublaslt, loader, nvrtc
from mstrain.backends.gpu.libraries.calls import library_call
from mstrain.backends.gpu.libraries.convolution import Convolution, PlannedConvolution
from mstrain.compiler import make_plan
from mstrain.core import executor
from mstrain.core.dtypes import bfloat16, float16, float32, int32
from mstrain.core.shapes import Spec
from mstrain.errors import RunError
from mstrain.runtime import graph_of
from mstrain.train.build.experiment import assembled
from tests.backends.gpu.configs import NAMES, packaged
from tests.backends.gpu.emulation import runtime
from tests.backends.gpu.emulation.kernels import joined
from tests.backends.gpu.emulation.libraries import H100, h100
from tests.backends.gpu.test_kernels import launches_of
from tests.backends.gpu.test_primitives import cases_in

pytestmark = pytest.mark.usefixtures("wheels")

LEVELS = ["O0", "O1", "O2", "O3", "auto", "{level: O2, dtype: bfloat16}"]


def emitted(launches):
    return [each.source for each in launches if each.kind != "call"]


@cache
def packaged_sources():
    sources = []
    for name in NAMES:
        for level in LEVELS:
            config = packaged(name, "device=gpu", f"amp={level}")
            with context.planning_only(), assembled(config) as experiment:
                graph = graph_of(experiment.step, *experiment.batch)
                sources += emitted(executor.active().explain(graph, source=True).kernels)
    return list(dict.fromkeys(sources))


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_of_every_packaged_config_compiles(architecture):
    sources = packaged_sources()
    cubin = nvrtc.cubin(joined(sources), architecture)
    assert cubin.startswith(b"\x7fELF")
    assert len(set(re.findall(rb"\.text\.(launch_\w+)", cubin))) == len(sources) > 100


@pytest.mark.parametrize("dtype", [float32, np.dtype(float), bfloat16], ids=str)
def test_every_primitive_compiles(dtype):
    launches = (
        launches_of(lambda *inputs, op=op, params=params: op(*inputs, **params), *arrays)
        for _, op, arrays, params in cases_in(dtype)
    )
    sources = list(dict.fromkeys(source for each in launches for source in emitted(each)))
    assert nvrtc.compiled(joined(sources), "compute_80").count(b".entry") == len(sources)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
def test_a_large_tensor_is_read_and_written_in_vectors_from_registers(dtype):
    x = np.empty((1 << 16, 64), dtype)
    (source, _) = emitted(launches_of(lambda x: (x * x, (x * x).sum(0)), x))
    ptx = nvrtc.compiled(source, "compute_90").decode()
    moves = set(re.findall(r"\b(?:ld|st)\.(?!param|shared)\S+", ptx))
    assert {move[:2] for move in moves} == {"ld", "st"}
    assert all(re.fullmatch(r"..\.global(\.nc)?\.(v4\..32|v2\..64)", move) for move in moves), moves


def test_a_cubin_is_compiled_once_for_each_architecture(monkeypatch):
    (source,) = emitted(launches_of(ops.tanh, np.empty(77, float32)))
    first = nvrtc.cubin(source, 80)
    assert nvrtc.cubin(source, 90) != first
    monkeypatch.setattr(nvrtc, "compiled", None)
    assert nvrtc.cubin(source, 80) == first


def test_a_kernel_that_does_not_compile_shows_the_log():
    with pytest.raises(RunError, match="nothing_like_it"):
        nvrtc.compiled("__global__ void f() { nothing_like_it(); }", "sm_90")


@cache
def convolutions_of_resnet50():
    network = nn.WithLossCell(models.ResNet50(), nn.CrossEntropyLoss())
    step = nn.TrainOneStepCell(network, nn.SGD(network.trainable_params(), 0.1)).set_train()
    graph = graph_of(step, Spec((256, 3, 224, 224), float32), Spec((256,), int32))
    calls = map(library_call, make_plan(graph, GpuTarget()).kernels)
    return [call for call in calls if isinstance(call, Convolution)]


@pytest.mark.parametrize(
    ("dtype", "tf32"), [(float32, False), (float32, True), (float16, False), (bfloat16, False)]
)
def test_cudnn_plans_every_convolution_of_resnet50(dtype, tf32):
    cudnn, convolutions = loader.cudnn(), convolutions_of_resnet50()
    assert len(convolutions) == 3 * 53 - 1  # the images need no gradient
    for each in set(convolutions):
        planned = PlannedConvolution(cudnn, each._replace(dtype=dtype), tf32, True, **h100(cudnn))
        assert tuple([*planned._places][-1].get_dim()) == each.shapes[-1]
        if dtype == float32 and not tf32:  # transposing would take up to 980 MiB
            assert planned.workspace_bytes < 300 << 20
        elif dtype != float16:  # where two of the first choices have a note that we shun
            planned._graph.build_plan_at_index(0)  # raises if the first choice was ruled out


def test_a_larger_batch_keeps_its_engine():
    cudnn, stem = loader.cudnn(), convolutions_of_resnet50()[-1]
    image, grad, weight = stem.shapes
    doubled = stem._replace(shapes=((512, *image[1:]), (512, *grad[1:]), weight))
    planned = PlannedConvolution(cudnn, doubled, True, True, **h100(cudnn))
    planned._graph.build_plan_at_index(0)
    assert planned.workspace_bytes > 1 << 30


def test_a_convolution_that_cudnn_refuses_is_named():
    cudnn, stem = loader.cudnn(), convolutions_of_resnet50()[0]
    impossible = stem._replace(geometry=stem.geometry._replace(stride=(3, 3)))
    with pytest.raises(RunError, match=r"no deterministic algorithm for cuDNN: conv_fprop[^\n]*$"):
        PlannedConvolution(cudnn, impossible, False, True, **h100(cudnn))


PLAN_ATTENTION = """
import sys
from itertools import product
from mstrain import bfloat16, float16
from mstrain.backends.gpu.libraries import attention, loader
from mstrain.errors import RunError

cudnn = loader.cudnn()
h100 = {"device_property": cudnn.create_device_properties(sys.argv[1]), "sm_version": 90}
flags = [False, True]
for dtype, groups, n, *options in product([bfloat16, float16], [9, 3], [64, 12], *[flags] * 3):
    call = attention.Attention(dtype, (4, 200, 9, n), (4, 200, groups, n), 0.125, *options)
    print("CALL", call, flush=True)
    try:
        attention.PlannedAttention(cudnn, call, True, **h100)
        print("PLANNED", flush=True)
    except RunError:
        pass
"""


def test_an_engine_for_attention_gets_as_far_as_needing_the_driver(monkeypatch):
    monkeypatch.setenv("CUDNN_LOGLEVEL_DBG", "2")
    monkeypatch.setenv("CUDNN_LOGDEST_DBG", "stdout")
    command = [sys.executable, "-c", PLAN_ATTENTION, H100.read_text()]
    _, *logs = subprocess.check_output(command, text=True).split("CALL ")
    reached = {x.partition("\n")[0]: "libcuda == nullptr" in x or "PLANNED" in x for x in logs}
    assert len(reached) == 64
    assert reached == {call: " 64)" in call for call in reached}


@pytest.mark.usefixtures("host_kernels")
def test_cublaslt_is_called_as_its_header_declares():
    def passing(c_type):
        return 0 if c_type is ctypes.c_void_p or hasattr(c_type, "contents") else sizeof(c_type)

    sizeof, structure = ctypes.sizeof, "cublasLtMatmulHeuristicResult_t"
    claims = [f"{name} == {n}" for name, n in vars(cublaslt).items() if name.startswith("CU")]
    claims.append(f"sizeof({structure}) == {sizeof(cublaslt.Heuristic)}")
    for name, _ in cublaslt.Heuristic._fields_:
        claims.append(
            f"offsetof({structure}, {name}) == {getattr(cublaslt.Heuristic, name).offset}"
        )
    for name, parameters in cublaslt.SIGNATURES.items():
        sizes = ", ".join(str(passing(each)) for each in parameters)
        claims.append(f"std::is_same_v<decltype(passing({name})), Sizes<{sizes}>>")
    program = [
        "#include <cstddef>\n#include <type_traits>\n#include <cublasLt.h>",
        "template <int...> struct Sizes {};",
        "template <class... P> Sizes<(std::is_pointer_v<P> ? 0 : int(sizeof(P)))...>",
        "passing(cublasStatus_t (*)(P...));",
        *(f"static_assert({claim});" for claim in claims),
    ]
    command = [
        "g++",
        "-std=c++17",
        "-fsyntax-only",
        f"-I{loader.include_folder()}",
        "-xc++",
        "-",
    ]
    done = subprocess.run(command, input="\n".join(program), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_emulation_has_only_what_cupy_has():
    def names(thing):
        return {name for name in vars(thing) if not name.startswith("_")}

    ours, cupy = runtime.EmulatedGpu(None, False).cupy, loader.cupy()
    pairs = [(ours, cupy), (ours.cuda, cupy.cuda), (ours.cuda.runtime, cupy.cuda.runtime)]
    for name in "Stream", "Event", "Graph", "MemoryPool", "Module":
        pairs.append((getattr(runtime, name), getattr(cupy.cuda, name)))
    for emulated, real in pairs:
        assert names(emulated) <= set(dir(real))
    for name in "memcpyHostToDevice", "memcpyDeviceToHost", "memcpyDeviceToDevice":
        assert getattr(ours.cuda.runtime, name) == getattr(cupy.cuda.runtime, name)


def test_with_no_device_in_sight_the_real_cupy_gives_one_line(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = "import mstrain; mstrain.context.set_context(device_target='GPU')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "UsageError: cannot use a GPU: the NVIDIA driver " in done.stderr.splitlines()[-1]
