"""What a finished run prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from mstrain.cli.curve import draw_curve
from mstrain.cli.terminal import console, counted, literal, metrics
from mstrain.runs.folder import RunFolder

CURVE_WIDTH, CURVE_HEIGHT = 64, 9


def show_summary(summary: Mapping[str, Any]) -> None:
    output, folder = console(), Path(summary["run_dir"])
    _show_curve(output, RunFolder(folder), summary["steps"])
    skipped = summary["skipped_steps"]
    rows = {
        "steps": f"{summary['steps']:,} in {summary['seconds']:.2f} s,"
        f" {summary['samples_per_second']:,.0f} samples/s"
        + (f"; {skipped:,} skipped for overflow" if skipped else "")
        + ("; stopped early" if summary["stopped_early"] else ""),
        "train": metrics(summary["train"]),
    }
    if evaluation := summary.get("eval"):
        rows["eval"] = f"{metrics(evaluation)} on {counted(evaluation['samples'], 'sample')}"
    if baseline := summary.get("baseline"):
        rows["baseline"] = f"{metrics(baseline)}, knowing nothing of the inputs"
    if best := summary.get("best"):
        rows["best"] = f"{metrics(best['eval'])} after epoch {best['epoch']:,}"
    rows["saved in"] = str(
        folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder
    )
    for name, value in rows.items():
        output.print(Text.assemble((f"{name:>8}  ", "bold"), literal(value)), soft_wrap=True)


def _show_curve(output: Console, folder: RunFolder, steps: int) -> None:
    if output.options.ascii_only:
        return
    points = ((row["step"], row["loss"]) for row in folder.metrics() if row.get("loss") is not None)
    width = max(20, min(CURVE_WIDTH, output.width - 14))
    if lines := draw_curve(points, steps, width, CURVE_HEIGHT):
        output.print()
        for label, dots in lines:
            output.print(Text.assemble((label, "dim"), (dots, "cyan")))
        output.print()
