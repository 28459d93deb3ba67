"""Loss curves in braille characters, each of which holds 2 by 4 dots."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from rich.text import Text

from mstrain.core.dtypes import Array

Points: TypeAlias = Iterable[tuple[int, float]]

BRAILLE_BLANK = 0x2800
DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
LOG_SCALE_RATIO = 20
"""Losses that fall by more than this factor are drawn on a logarithmic scale."""
TRAIN_STYLE, EVAL_STYLE, EVAL_MARK = "cyan", "yellow", "o"


def draw_curve(train: Points, held_out: Points, steps: int, width: int, height: int) -> list[Text]:
    """Return the lines of a plot: a curve of the training loss, and a mark for each evaluation.

    The points are the losses at any of the run's `steps`. A curve needs at least two.
    """
    centres, means = _averaged(train, steps, 2 * width)
    if len(means) < 2:
        return []
    values = np.interp(np.linspace(1, steps, 2 * width), centres, means)
    marked_steps, marked = _averaged(held_out, steps, width // 2)
    every = np.concatenate([values, marked])
    logarithmic = every.min() > 0 and every.max() > LOG_SCALE_RATIO * every.min()
    levels = np.log(every) if logarithmic else every
    depths = (levels.max() - levels) / (np.ptp(levels) or 1)
    rows, marked_rows = np.split(np.rint(depths * (4 * height - 1)).astype(int), [len(values)])

    dots = np.zeros((4 * height, 2 * width), int)
    for column, (before, row) in enumerate(zip([rows[0], *rows], rows, strict=False)):
        dots[min(before + 1, row) : max(before - 1, row) + 1, column] = 1
    codes = np.einsum("aibj,ij->ab", dots.reshape(height, 4, width, 2), DOT_BITS) + BRAILLE_BLANK
    cells = [[(chr(code), TRAIN_STYLE) for code in line] for line in codes.tolist()]
    for step, row in zip(marked_steps, marked_rows, strict=True):
        cells[row // 4][int((step - 1) * width / steps)] = EVAL_MARK, EVAL_STYLE

    labels = [f"{every.max():.3g}", *[""] * (height - 2), f"{every.min():.3g}"]
    labels[(height - 1) // 2] = "loss (log)" if logarithmic else "loss"
    margin, first, last = max(map(len, labels)), "step 1", f"{steps:,}"
    legend = f"{EVAL_MARK} eval" if len(marked) else ""
    return [
        *(
            Text.assemble((f"{label:>{margin}} │", "dim"), *line)
            for label, line in zip(labels, cells, strict=True)
        ),
        Text(f"{'':{margin}} └{'─' * width}", "dim"),
        Text.assemble(
            (f"{'':{margin}}  {first}", "dim"),
            (legend.center(width - len(first) - len(last)), EVAL_STYLE),
            (last, "dim"),
        ),
    ]


def _averaged(points: Points, steps: int, spans: int) -> tuple[Array, Array]:
    """Return the mean step and loss of each span that has points, in constant memory."""
    totals = [[0.0, 0.0, 0.0] for _ in range(spans)]
    for step, loss in points:
        if step <= steps:
            total = totals[(step - 1) * spans // steps]
            total[:] = total[0] + step, total[1] + loss, total[2] + 1
    step_sums, loss_sums, counts = np.array(totals).T
    used = counts > 0
    return step_sums[used] / counts[used], loss_sums[used] / counts[used]
