"""Time a training step on the GPU beside PyTorch, each at its defaults and at its best.

    python benchmarks/gpu.py [WORKLOAD]... [--python ~/peers/bin/python]

`mstrain` and `eager` leave the precision as it comes: PyTorch then convolves in TF32, and mstrain
does not. `tf32` is mstrain with TF32. `tuned` is PyTorch with TF32 everywhere and cuDNN's timing of
algorithms, and `compiled` adds torch.compile with CUDA graphs. ResNet-50, GPT-2 (16 x 1,024 tokens,
no dropout) and the LoRA step of SmolLM2-135M (4 x 128) run in bfloat16.

Batches lie on the device, and only the last loss of a group of steps is read. Prints each figure as
it comes, and then a Markdown table of milliseconds.
"""

import itertools
import math
import statistics
import subprocess
import sys
import threading
import time
import traceback
from importlib import import_module

from gpu_workloads import IS_REHEARSAL, WORKLOADS, is_float32

OURS, PEERS = ("mstrain", "tf32"), ("eager", "tuned", "compiled")
SHARES = {"mstrain": 4, "eager": 2, "tf32": 1, "compiled": 5, "tuned": 1}
"""The order of the engines, and their shares of the time."""
WARM_UP_STEPS, GROUP_STEPS, TIMED_SECONDS = (2, 1, 0) if IS_REHEARSAL else (10, 20, 1)
FIGURE = "milliseconds:"


def step_milliseconds(engine, workload):
    side = import_module("gpu_in_mstrain" if engine in OURS else "gpu_in_torch")
    step, on_device = side.build(workload, engine)
    data = itertools.cycle([tuple(map(on_device, pair)) for pair in workload.batches()])

    def group(steps):
        started = time.perf_counter()
        for _ in range(steps):
            loss = step(*next(data))
        if not math.isfinite(loss := float(loss)):
            raise ArithmeticError(f"the loss is {loss}")
        return 1e3 * (time.perf_counter() - started) / steps

    group(WARM_UP_STEPS)
    times, deadline = [], time.perf_counter() + TIMED_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(group(GROUP_STEPS))
    return statistics.median(times)


def serve(engine, *names):
    """Runs in the engine's own process, which ends at a failure, as that may spoil the device."""
    try:
        for name in names:
            print(FIGURE, step_milliseconds(engine, WORKLOADS[name]), flush=True)
    except Exception:
        sys.exit(traceback.format_exc(-6)[-2000:])


def measured(python, engine, names, seconds):
    """After a workload that fails, a new process goes on with the next."""
    times, waiting, deadline = {}, list(names), time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        command = [python, __file__, "--serve", engine, *waiting]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            (timer := threading.Timer(deadline - time.monotonic(), process.kill)).start()
            for line in process.stdout:
                if line.startswith(FIGURE):
                    times[name := waiting.pop(0)] = float(line.removeprefix(FIGURE))
                    print(f"{name} {engine}: {times[name]:.4g} ms", flush=True)
            timer.cancel()
        if waiting and time.monotonic() < deadline:
            print(f"{waiting.pop(0)} {engine}: failed", flush=True)
    if waiting:
        print(f"{engine} had no time for {' '.join(waiting)}", flush=True)
    return times


def compare(names, python, minutes):
    from speed import number

    names, deadline = list(dict.fromkeys(names or WORKLOADS)), time.monotonic() + 60 * minutes
    times = {}
    for engine, share in SHARES.items():
        rest = sum(each for other, each in SHARES.items() if other not in times)
        seconds = (deadline - time.monotonic()) * share / rest
        own = [name for name in names if engine != "tf32" or is_float32(WORKLOADS[name])]
        times[engine] = measured(sys.executable if engine in OURS else python, engine, own, seconds)
    engines = *OURS, *PEERS
    print("A rehearsal with no GPU: these figures mean nothing.\n" * IS_REHEARSAL)
    print(f"| Workload | Batch | {' | '.join(engines)} | eager / mstrain | best / best |")
    print("|---" * (len(engines) + 4) + "|")
    for name in names:
        row = {engine: times[engine].get(name) for engine in engines}
        ours, theirs = (min(filter(None, map(row.get, x)), default=None) for x in (OURS, PEERS))
        pairs = (row["eager"], row["mstrain"]), (theirs, ours)
        figures = *row.values(), *(peer / own if peer and own else None for peer, own in pairs)
        print(f"| {name} | {WORKLOADS[name].batch} | {' | '.join(map(number, figures))} |")
    sys.exit(len(times["mstrain"]) < len(names))


def main():
    import click  # the peer's environment need not have it

    @click.command(help=__doc__)
    @click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
    @click.option("--python", default=sys.executable, help="The interpreter that has PyTorch.")
    @click.option("--minutes", default=9.0, help="Stop then, and show the figures so far.")
    def command(**options):
        compare(**options)

    command()


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
