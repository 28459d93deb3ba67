"""Time a step of mstrain and of every installed peer in turn, each in a process of its own.

    python benchmarks/speed.py --python ~/peers/bin/python --python ~/mindspore/bin/python

Peers may live in other environments, which --python names. Prints Markdown tables.
"""

import json
import os
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import click
from workloads import GENERAL, HEADLINE, WORKLOADS

OURS = "mstrain:graph"
ENGINES = OURS, "torch:eager", "torch:compile", "jax:jit", "mindspore:graph"
PYNATIVE = "mstrain:pynative", "mindspore:pynative"
TURNS = 5
MEASURES = {
    "step_ms": "Median milliseconds a step",
    "first_step_s": "Seconds from process start to the end of the first step",
    "peak_mb": "Peak memory in MB",
}


def interpreter_with(module, interpreters):
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    having = (each for each in interpreters if subprocess.run([each, "-c", probe]).returncode == 0)
    return next(having, None)


class Contestant:
    """An engine's process, which is frozen between its turns so that it can take no core."""

    def __init__(self, python, engine, workload, cache, **settings):
        command = [python, Path(__file__).with_name("time_step.py"), engine, workload]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = os.environ | {"MSTRAIN_CACHE_DIR": cache, **settings}
        if engine.startswith("mindspore"):
            # With AVX-512, its oneDNN falls back to reference convolutions, ten times slower.
            environment["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self.name, self.figures = f"{workload} {engine}", {}
        self._listen()

    def take_turn(self, seconds, *alongside):
        running = [each for each in (self, *alongside) if each.figures]
        for each in running:
            each.process.send_signal(signal.SIGCONT)
            print(seconds, file=each.process.stdin, flush=True)
        for each in running:
            each._listen()

    def finish(self):
        self.process.kill()
        self.process.wait()
        return self.figures

    def _listen(self):
        line = ""
        for line in self.process.stdout:
            if line.startswith('{"first_step_s"'):
                self.figures = json.loads(line)
                self.process.send_signal(signal.SIGSTOP)
                return
        self.figures = {}
        click.echo(f"{self.name} cannot run: {line.strip()[:200]}", err=True)


def row_of(workload, pythons, seconds, preload):
    """The engines take short turns, so that a busy spell of the machine hits all of them.

    mstrain starts twice: with an empty kernel cache, and with the one that this leaves.
    """
    with TemporaryDirectory() as cache:
        cold = Contestant(sys.executable, OURS, workload, cache).finish()
        started = {}
        for name, python in pythons.items():
            settings = {"LD_PRELOAD": preload} if preload and name.startswith("torch") else {}
            started[name] = Contestant(python, name, workload, cache, **settings)
        try:
            for _, contestant in product(range(TURNS), started.values()):
                contestant.take_turn(seconds / TURNS)
        finally:
            row = {name: contestant.finish() for name, contestant in started.items()}
    times = (f"{name} {number(figures.get('step_ms'))}" for name, figures in row.items())
    click.echo(f"{workload}: {', '.join(times)}", err=True)
    return row | {"empty cache": cold}


def number(value):
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def show(measure, rows):
    columns = dict.fromkeys(name for row in rows.values() for name in row if measure in row[name])
    print(f"\n{MEASURES[measure]}\n\n| Workload | {' | '.join(columns)} | best peer / mstrain |")
    print("|---" * (len(columns) + 2) + "|")
    ratios = []
    for workload, row in rows.items():
        values = {name: row[name].get(measure) for name in columns}
        peers = [values[name] for name in ENGINES[1:] if values.get(name)]
        ratio = min(peers) / values[OURS] if peers and values[OURS] else None
        ratios += [ratio] if ratio else []
        print(f"| {workload} | {' | '.join(map(number, [*values.values(), ratio]))} |")
    if ratios:
        print(f"| geometric mean {'| ' * len(columns)}| {number(geometric_mean(ratios))} |")


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--python", "interpreters", multiple=True, help="Also look for peers here.")
@click.option("--general", is_flag=True, help="Other batches, widths and layers, and evaluation.")
@click.option("--pynative", is_flag=True, help="Also time the pynative modes.")
@click.option("--skip", multiple=True, type=click.Choice(ENGINES[1:]), help="Leave out this peer.")
@click.option("--seconds", default=2.0, help="How long to time each.")
@click.option("--preload", help="A library to preload into PyTorch's process.")
def main(workloads, interpreters, general, pynative, skip, seconds, preload):
    engines = [each for each in (*ENGINES, *PYNATIVE * pynative) if each not in skip]
    found = {e: interpreter_with(e.split(":")[0], [sys.executable, *interpreters]) for e in engines}
    pythons = {engine: python for engine, python in found.items() if python}
    names = workloads or (GENERAL if general else HEADLINE)
    rows = {name: row_of(name, pythons, seconds, preload) for name in names}
    for measure in MEASURES:
        show(measure, rows)


if __name__ == "__main__":
    main()
