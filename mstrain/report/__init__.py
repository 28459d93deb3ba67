"""One self-contained HTML page on some runs, finished or not."""

from collections.abc import Sequence
from pathlib import Path

from mstrain.report.finding import find
from mstrain.report.page import render
from mstrain.runs.output_guard import check_output
from mstrain.system.files import replacing


def write_report(paths: Sequence[Path], out: Path, sort: str | None = None) -> None:
    found = find(paths)
    page = render(found, sort)
    check_output(out, [run.folder.path for run in found.runs])
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))
