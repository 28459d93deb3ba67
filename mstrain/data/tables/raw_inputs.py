"""What the exported model of a table takes: raw numbers, which it standardises itself."""

from __future__ import annotations

import numpy as np

from mstrain import ops
from mstrain.core import Tensor
from mstrain.data.preprocessing import Preprocessing
from mstrain.data.source import RawInputs

NUMBERS, CATEGORIES = "numbers", "categories"
"""The fields of a table, for a network that names them."""


def raw_inputs(data: Preprocessing) -> RawInputs:
    fitted, (name, first) = data.fitted, next(iter(data.inputs.items()))
    has_ids = CATEGORIES in data.inputs
    columns = [*fitted["numbers"], *fitted["dates"]]
    categories = [
        f"{column}={each}"
        for column, names in fitted["categories"].items()
        for each in (["?", *names] if has_ids else names)
    ]
    lists = (
        {"columns": columns, CATEGORIES: categories}
        if has_ids
        else {"columns": columns + categories}
    )
    parts = {
        "numbers": "numbers in their own units, NaN for an empty cell",
        "dates": "dates as days since 1970-01-01",
        "categories": "each category's position among the `categories`, `column=?` if unknown"
        if has_ids
        else "1 or 0 for each category",
    }
    meaning = "the `columns` in the metadata: " + "; ".join(parts[k] for k in parts if fitted[k])
    if name == CATEGORIES:
        return RawInputs(data.inputs, meaning, lists=lists)
    one_hot = (0, first.shape[0] - len(columns))  # these come last, and stay as they are
    mean, std = np.pad(fitted["mean"], one_hot), np.pad(fitted["std"], one_hot, constant_values=1)

    def prepare(rows: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        standard = (rows - Tensor(mean, rows.dtype)) / Tensor(std, rows.dtype)
        return ops.where(rows == rows, standard, 0.0), *others

    def restore(rows: Tensor) -> Tensor:
        return rows * Tensor(std, rows.dtype) + Tensor(mean, rows.dtype)

    return RawInputs(data.inputs, meaning, prepare, restore, lists)
