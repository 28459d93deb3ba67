"""From a graph for any batch size to an ONNX model."""

from collections.abc import Sequence
from math import prod

from onnx import ModelProto, ValueInfoProto, helper

from mstrain.core.control.loop import loop_result, run_loop
from mstrain.core.dtypes import DType, widened
from mstrain.errors import UsageError
from mstrain.interchange.onnx import arithmetic, movement, products
from mstrain.interchange.onnx.loops import write_loop
from mstrain.interchange.onnx.pooling import find_pool
from mstrain.interchange.onnx.symbolic_batch import (
    AnyBatchGraph,
    Filled,
    FixedBatch,
    Size,
    SymbolicNode,
    Varying,
    fixed,
    refusal,
)
from mstrain.interchange.onnx.writer import Value, Writer, carrier

OPSET, IR_VERSION = 18, 8
MAX_WEIGHT_BYTES = (1 << 31) - (16 << 20)
"""A protobuf message ends at 2 GiB, and the nodes need some of that."""

RULES = arithmetic.RULES | movement.RULES | products.RULES


def translate(graph: AnyBatchGraph, inputs: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    _check_size(graph)
    emit = Writer([*inputs, *outputs], batched_input=inputs[0])
    given = [
        _converted(emit, name, widened(step.dtype), carrier(step.dtype))
        for name, step in zip(inputs, graph.inputs, strict=True)
    ]
    results = _write_graph(emit, graph, given)
    for name, found, step in zip(outputs, results, graph.outputs, strict=True):
        result = _converted(emit, found, carrier(step.dtype), widened(step.dtype))
        emit.nodes.append(helper.make_node("Identity", [result], [name]))
    ends = map(_declared, inputs, graph.inputs), map(_declared, outputs, graph.outputs)
    body = helper.make_graph(emit.nodes, "network", [*ends[0]], [*ends[1]], emit.initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION)


def _write_graph(emit: Writer, graph: AnyBatchGraph, inputs: Sequence[str]) -> list[str]:
    """Write what the outputs need, and return their names."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    pools = {step: pool for step in graph.steps if (pool := find_pool(step))}
    needed = set(graph.outputs)
    for step in reversed(graph.steps):
        if step in needed:
            needed.update([pools[step].source] if step in pools else step.inputs)
    values: dict[SymbolicNode, Value] = {}
    loops: dict[SymbolicNode, list[str]] = {}
    for step in filter(needed.__contains__, graph.steps):
        emit.cell = step.name
        if step.operation == run_loop.name:
            operands = [values[operand] for operand in step.inputs]
            loops[step] = write_loop(emit, step.params["loop"], operands, _write_graph)
            continue
        if step in given:
            name = given[step]
        elif step in pools:
            name = pools[step].write(emit, values[pools[step].source])
        elif step.operation == loop_result.name:
            name = loops[step.inputs[0]][step.params["index"]]
        else:
            name = _written(emit, step, [values[operand] for operand in step.inputs])
        values[step] = Value(name, step.shape, step.dtype)
    return [values[step].name for step in graph.outputs]


def _written(emit: Writer, step: SymbolicNode, operands: Sequence[Value]) -> str:
    if isinstance(step.constant, Filled):
        number = step.constant.value
        source = emit.scalar(number) if isinstance(number, Varying) else number
        return emit("Expand", emit.cast(source, carrier(step.dtype)), step.shape)
    if step.constant is not None:
        return emit.constant(step.constant.astype(carrier(step.dtype)), step.name)
    if step.operation not in RULES:
        raise UsageError(f"cannot export `{step.name}`: ONNX has nothing for {step.operation}")
    try:
        return RULES[step.operation](emit, *operands, **step.params)
    except FixedBatch:
        raise refusal(step.name) from None


def _converted(emit: Writer, name: str, found: DType, wanted: DType) -> str:
    return name if found == wanted else emit.cast(name, wanted)


def _declared(name: str, step: SymbolicNode) -> ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(widened(step.dtype))
    return helper.make_tensor_value_info(name, dtype, [_dimension(size) for size in step.shape])


def _dimension(size: Size) -> int | str | None:
    if isinstance(size, Varying):
        return "batch" if size == Varying(1, 0) else None
    return size


def _check_size(graph: AnyBatchGraph) -> None:
    stored = [s for s in graph.steps if not isinstance(s.constant, Filled | None)]
    size = sum(prod(map(fixed, step.shape)) * carrier(step.dtype).itemsize for step in stored)
    if size > MAX_WEIGHT_BYTES:
        raise UsageError(f"cannot export {size:,} bytes of weights: an ONNX file ends at 2 GiB")
