"""One self-contained HTML page on some runs, finished or not."""

from collections.abc import Sequence
from pathlib import Path

from mstrain.report.page import render
from mstrain.report.runs import read_runs
from mstrain.runs.output_guard import check_output
from mstrain.system.files import replacing


def write_report(paths: Sequence[Path], out: Path) -> None:
    page = render(read_runs(paths))
    check_output(out, paths)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
