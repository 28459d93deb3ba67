"""A finished run as an ONNX model, from raw numbers to results in the labels' own terms."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mstrain import nn, ops
from mstrain.core import Tensor, float32
from mstrain.core.shapes import Spec
from mstrain.core.tracing import trace_graph
from mstrain.inference.load import FinishedRun, opened
from mstrain.inference.output_guard import check_output
from mstrain.interchange.onnx import require_onnx, to_onnx
from mstrain.runs.data_info import DataInfo
from mstrain.system.files import replacing
from mstrain.train.build.objective import REGRESSION_LOSSES


class Port(NamedTuple):
    """An input or an output of the model."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    meaning: str


def export(
    path: Path, out: Path, overrides: Sequence[str] = (), allow_plugins: bool = False
) -> list[Port]:
    """Write the model, and return its inputs and outputs."""
    require_onnx()
    from onnx.helper import tensor_dtype_to_np_dtype

    with opened(path, overrides, allow_plugins) as run:
        check_output(out, [path])
        samples = _samples(run)
        specs = [Spec((run.batch_size, *shape), dtype) for shape, dtype in samples.values()]
        count = len(trace_graph(lambda *inputs: _results(run, *inputs), *specs).outputs)
        first, meaning = _first_output(run)
        meanings = {"input": _input_meaning(run.data), first: meaning}
        outputs = [first, *(f"output_{position}" for position in range(1, count))]
        metadata = meanings | {key: json.dumps(names) for key, names in _lists(run.data).items()}
        model = to_onnx(lambda *inputs: _results(run, *inputs), samples, outputs, metadata)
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


def _samples(run: FinishedRun) -> dict[str, Spec]:
    """Pixels come as float32, which every runtime's tools can supply."""
    first, *labels = run.data.sample
    samples = {"input": first if run.data.full_scale is None else Spec(first.shape, float32)}
    takes_labels = labels and run.objective.criterion is None
    return samples | {"label": labels[0]} if takes_labels else samples


def _results(run: FinishedRun, inputs: Tensor, *labels: Tensor) -> tuple[Tensor, ...]:
    if _is_table(run.data):
        inputs = _standardized(inputs, run.data)
    first, *others = run.objective.predictor(inputs, *labels)
    if (criterion := run.objective.criterion) is not None and run.data.classes is None:
        if isinstance(criterion.loss, nn.BCEWithLogitsLoss):
            first = first.sigmoid()
        if run.data.label_scale is not None:
            first = first * run.data.label_scale[1] + run.data.label_scale[0]
    return first, *others


def _is_table(data: DataInfo) -> bool:
    return {"numbers", "dates", "categories", "mean", "std"} <= data.fitted.keys()


def _standardized(rows: Tensor, data: DataInfo) -> Tensor:
    """As the table's reader does it. One-hot columns, which come last, stay as they are."""
    one_hot = (0, rows.shape[1] - len(data.fitted["mean"]))
    mean = Tensor(np.pad(data.fitted["mean"], one_hot), float32)
    std = Tensor(np.pad(data.fitted["std"], one_hot, constant_values=1), float32)
    return ops.where(rows == rows, (rows - mean) / std, 0.0)


def _input_meaning(data: DataInfo) -> str:
    if _is_table(data):
        parts = {
            "numbers": "numbers in their own units, NaN for an empty cell",
            "dates": "dates as days since 1970-01-01",
            "categories": "1 or 0 for each category",
        }
        present = "; ".join(words for key, words in parts.items() if data.fitted[key])
        return f"the `columns` in the metadata: {present}"
    if "vocabulary" in data.fitted:
        return "each character's position among the `class_names` in the metadata"
    if data.full_scale is not None:
        return f"raw values, on which {data.full_scale:g} is full scale; the model scales them"
    return "samples as in the training data"


def _first_output(run: FinishedRun) -> tuple[str, str]:
    if run.objective.criterion is None:
        return "output", "what the network returns"
    if run.data.classes is None:
        return "prediction", "in the labels' own units"
    direct = isinstance(run.objective.criterion.loss, REGRESSION_LOSSES)
    return "scores" if direct else "logits", "for the `class_names` in the metadata"


def _lists(data: DataInfo) -> dict[str, list[str]]:
    lists = {}
    if data.classes is not None:
        lists["class_names"] = list(data.class_names or map(str, range(data.classes)))
    if _is_table(data):
        categories = data.fitted["categories"].items()
        one_hot = [f"{column}={each}" for column, names in categories for each in names]
        lists["columns"] = [*data.fitted["numbers"], *data.fitted["dates"], *one_hot]
    return lists
