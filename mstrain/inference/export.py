"""A finished run as an ONNX model, from raw numbers to results in the labels' own terms."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mstrain.core import Tensor
from mstrain.core.shapes import Spec
from mstrain.data.fields import LABEL
from mstrain.inference.ensemble import Adapter, shared_inputs
from mstrain.inference.load import Opening, OpenRun, opened
from mstrain.interchange.onnx import require_onnx, to_onnx
from mstrain.runs.output_guard import check_output
from mstrain.runtime.capture import trace_converted
from mstrain.system.files import replacing


class Port(NamedTuple):
    """An input or an output of the model."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    meaning: str


def export(opening: Opening, out: Path) -> list[Port]:
    """Write the model, and return its inputs and outputs."""
    require_onnx()
    from onnx.helper import tensor_dtype_to_np_dtype

    with opened(opening) as run:
        check_output(out, [opening.path])
        raw, adapters = shared_inputs([each.data.raw_inputs for each in run.members])
        task, results = run.model.task, partial(_results, run, adapters, len(raw.fields))
        fields = dict(raw.fields)
        if run.data.label is not None and task.loss is None:
            fields[LABEL] = run.data.label
        specs = [each.spec(run.batch_size) for each in fields.values()]
        count = len(trace_converted(results, *specs).outputs)
        first, meaning = task.export_port()
        meanings = {next(iter(fields)): raw.meaning, first: meaning}
        outputs = [first, *(f"output_{position}" for position in range(1, count))]
        lists = dict(raw.lists) | ({"class_names": task.class_names()} if run.data.classes else {})
        metadata = meanings | {key: json.dumps(names) for key, names in lists.items()}
        samples = {name: Spec(each.shape, each.dtype) for name, each in fields.items()}
        model = to_onnx(results, samples, outputs, metadata)
    with replacing(out) as file:
        file.write(model.SerializeToString())
    return [
        Port(
            end.name,
            tensor_dtype_to_np_dtype(end.type.tensor_type.elem_type).name,
            tuple(
                dim.dim_param or str(dim.dim_value or "?") for dim in end.type.tensor_type.shape.dim
            ),
            meanings.get(end.name, ""),
        )
        for end in (*model.graph.input, *model.graph.output)
    ]


def _results(
    run: OpenRun, adapters: Sequence[Adapter], inputs: int, *batch: Tensor
) -> tuple[Tensor, ...]:
    outputs = [
        each.model.objective.predictor(
            *each.data.raw_inputs.prepare(*adapt(batch[:inputs])), *batch[inputs:]
        )
        for each, adapt in zip(run.members, adapters, strict=True)
    ]
    task, (first, *others) = run.model.task, outputs[0]
    if run.folds:
        tasks = [each.model.task for each in run.folds]
        first, others = task.blend(tasks, [each[0] for each in outputs]), []
    return task.export_head(first), *others
