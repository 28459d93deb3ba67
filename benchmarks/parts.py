"""Time a training step of every layer, loss, optimizer, amp level and model beside PyTorch eager.

    python benchmarks/parts.py --no-pynative "Conv*" "*/large"

Needs PyTorch. Patterns choose among the names that --list prints. Prints a Markdown table, the
worst case first. Under amp, PyTorch's time is the better of autocast and float32.
"""

import math
import sys
import traceback
from fnmatch import fnmatchcase
from statistics import geometric_mean, median
from time import perf_counter, sleep

import click
from part_cases import CASES, types_without_a_case
from speed import number
from twins import torch_step
from with_torch import tensor

from mstrain import Tensor, context

MODES = {"graph": context.GRAPH_MODE, "pynative": context.PYNATIVE_MODE}
TURNS = 3
PAUSE = 0.015
"""Seconds for the last engine's threads to stop spinning."""


def mstrain_step(case, batch):
    cell, inputs = case.step_cell(), tuple(map(Tensor, batch))
    if case.scaled:
        return lambda: float(cell(*inputs)[0].asnumpy())
    return lambda: float(cell(*inputs).asnumpy())


def steps_of(case, modes):
    batch = case.batch()
    steps = {mode: mstrain_step(case, batch) for mode in modes}
    steps["torch"] = torch_step(case, *map(tensor, batch))
    if case.level != "O0":
        steps["autocast"] = torch_step(case, *map(tensor, batch), autocast=True)
    return steps


def turn(engine, step, seconds):
    """The times of one step or more, and the last loss."""
    if engine in MODES:
        context.set_context(mode=MODES[engine])
    sleep(PAUSE)
    times, now = [], perf_counter()
    deadline = now + seconds
    while not times or now < deadline:
        before, loss = now, step()
        now = perf_counter()
        times.append(now - before)
    if not math.isfinite(loss):
        raise ArithmeticError(f"the loss is {loss} in {engine}")
    return times, loss


def check_same_loss(case, losses):
    """A twin that computes something else would make its time meaningless."""
    drops = any(getattr(cell, "p", 0) for _, cell in case.network().cells_and_names())
    tolerance = 0.2 if drops else 1e-4 if case.level == "O0" else 0.02
    if not all(math.isclose(each, losses["torch"], rel_tol=tolerance) for each in losses.values()):
        raise ArithmeticError(f"the first losses differ: {losses}")


def row_of(case, modes, seconds):
    """Median milliseconds a step. Short turns let a busy spell of the machine hit all engines."""
    steps = steps_of(case, modes)
    first = {engine: turn(engine, step, 0) for engine, step in steps.items()}
    check_same_loss(case, {engine: loss for engine, (_, loss) in first.items()})
    times = {engine: [] for engine in steps}
    for _ in range(TURNS):
        for engine, step in steps.items():
            times[engine] += turn(engine, step, seconds / TURNS)[0]
        # Without instructions for halves, autocast can take a hundred times as long.
        if "autocast" in steps and min(times["autocast"]) > 5 * median(times["torch"]):
            del steps["autocast"]
    row = {engine: 1e3 * median(each) for engine, each in times.items()}
    best = min(row["torch"], row.get("autocast", math.inf))
    ratios = {f"torch / {mode}": best / row[mode] for mode in modes}
    return row | ratios | {"compile s": first["graph"][0][0]}


def show(rows, modes):
    ratios = [f"torch / {mode}" for mode in modes]
    columns = [*modes, "torch", "autocast", *ratios, "compile s"]
    print(f"Median milliseconds a step\n\n| Case | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    means = {ratio: geometric_mean(row[ratio] for row in rows.values()) for ratio in ratios}
    ordered = sorted(rows.items(), key=lambda item: item[1][ratios[0]])
    for name, row in *ordered, ("geometric mean", means):
        print(f"| {name} | {' | '.join(number(row.get(column)) for column in columns)} |")


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("--pynative/--no-pynative", default=True, help="Time pynative mode too.")
@click.option("--seconds", default=0.09, help="How long to time each engine on each case.")
@click.option("--list", "only_list", is_flag=True, help="Print the cases' names.")
def main(patterns, pynative, seconds, only_list):
    if missing := types_without_a_case():
        raise click.ClickException(f"part_cases.py has no case for {', '.join(missing)}")
    names = [name for name in CASES if any(fnmatchcase(name, each) for each in patterns or "*")]
    if not names:
        raise click.UsageError("no case matches; --list prints their names")
    if only_list:
        print(*names, sep="\n")
        return
    modes, rows = list(MODES)[: 1 + pynative], {}
    for name in names:
        try:
            rows[name] = row_of(CASES[name], modes, seconds)
        except Exception:
            click.echo(f"{name} failed:\n{traceback.format_exc()}", err=True)
            continue
        figures = (f"{column} {number(value)}" for column, value in rows[name].items())
        click.echo(f"{name}: {', '.join(figures)}", err=True)
    if rows:
        show(rows, modes)
    if failed := [name for name in names if name not in rows]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
