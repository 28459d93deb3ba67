"""What `parity`, and `compare` over several configs, print."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from mstrain.cli.terminal import console, literal, paragraph, table
from mstrain.cli.verdicts import show_divergence
from mstrain.parity.sweep.results import Result, Results

STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


@contextmanager
def watching_cases(total: int) -> Iterator[Callable[[Result], None]]:
    output, numbers = console(stderr=True), count(1)
    with Live(console=output, auto_refresh=False, transient=True) as live:

        def draw(line: Text, done: int) -> None:
            live.update(Group(line, ProgressBar(total, done, min(output.width, 80))), refresh=True)

        def finished(result: Result) -> None:
            done, case = next(numbers), result.case
            name = literal(f" {case.kind} {case.label}")
            line = Text.assemble(f"{done}/{total} ", _status(result), name)
            if output.is_interactive:
                draw(line, done)
            else:
                output.print(line, soft_wrap=True)

        if output.is_interactive:
            draw(Text(f"0/{total}"), 0)
        yield finished


def show_grid(results: Results) -> None:
    (kinds, rows), output = results.grid(), console()
    shown = table("config", *kinds)
    for label, row in rows.items():
        shown.add_row(
            literal(label), *(_status(row[kind]) if kind in row else "" for kind in kinds)
        )
    if rows:
        output.print(shown)
    _show_ending(output, results)


def show_comparisons(results: Results) -> None:
    """Show the cases of one kind, with each one's error and times."""
    output = console()
    sides = next((result.verdict.sides for result in results if result.verdict), ())
    numbers = ("steps", "max error", *(f"{side} ms" for side in sides))
    shown = table("config", "result", *numbers, numbers=numbers)
    for result in results:
        figures = []
        if verdict := result.verdict:
            times = (f"{time:.3g}" for time in verdict.step_ms.values())
            figures = [str(verdict.steps), f"{verdict.max_error:.1e}", *times]
        shown.add_row(literal(result.case.label), _status(result), *figures)
    output.print(shown)
    _show_ending(output, results)


def _show_ending(output: Console, results: Results) -> None:
    for result in results:
        if result.status == "failed":
            output.print()
            output.print(literal(f"{result.case.kind} {result.case.label}", "bold"))
            if result.verdict and result.verdict.divergence:
                show_divergence(output, result.verdict, result.verdict.divergence)
            else:
                reason = Text.assemble(("FAILED ", "bold red"), paragraph(result.reason))
                output.print(reason, soft_wrap=True)
            _show_command(output, result)
    skips = {(r.reason, r.is_fatal): r for r in reversed(results) if r.status == "skipped"}
    for result in reversed(skips.values()):
        lead = "Skipped, and not optional" if result.is_fatal else "Skipped"
        output.print()
        output.print(literal(f"{lead}: {result.reason}", "yellow"), soft_wrap=True)
        if result.is_fatal:
            _show_command(output, result)
    ending = ("PASSED ", "bold green") if results.passed else ("FAILED ", "bold red")
    output.print(Text.assemble("\n", ending, f"{results.summary()}."))


def _show_command(output: Console, result: Result) -> None:
    output.print(
        Text.assemble(("  repeat  ", "bold"), literal(result.case.command)), soft_wrap=True
    )


def _status(result: Result) -> Text:
    return Text(result.status, STYLES[result.status])
