"""One self-contained HTML page on some runs, finished or not."""

from collections.abc import Sequence
from pathlib import Path

from mstrain.interchange.output import replacing
from mstrain.train.overwriting import check_output
from mstrain.train.report.page import render
from mstrain.train.report.runs import read_runs


def write_report(paths: Sequence[Path], out: Path) -> None:
    page = render(read_runs(paths))
    check_output(out, paths)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
