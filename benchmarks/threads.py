"""What more cores give: all of them as threads of one step, against one thread.

    python benchmarks/threads.py resnet20 resnet18

The ceiling is what separate one-thread processes get done side by side, sharing only the memory
and the last cache. The arrangements take short turns, and each ratio is the median of the rounds.
"""

import os
import sys
from statistics import harmonic_mean, median
from tempfile import TemporaryDirectory

import click
from speed import OURS, Contestant, number
from workloads import WORKLOADS


def turn_ms(seconds, first, *others):
    first.take_turn(seconds, *others)
    return harmonic_mean([each.figures["turn_ms"] for each in (first, *others)])


def row_of(workload, rounds, seconds):
    cores = sorted(os.sched_getaffinity(0))
    with TemporaryDirectory() as cache:
        threaded, *singles = started = [
            Contestant(sys.executable, OURS, workload, cache, MSTRAIN_THREADS=str(threads))
            for threads in (len(cores), *[1] * len(cores))
        ]
        try:
            for core, single in zip(cores, singles, strict=True):
                os.sched_setaffinity(single.process.pid, {core})
            times = []
            for _ in range(rounds):
                one = harmonic_mean([turn_ms(seconds, single) for single in singles])
                shared, apart = turn_ms(seconds, threaded), turn_ms(seconds, *singles)
                times.append((one, shared, one / shared, len(cores) * one / apart))
        finally:
            for each in started:
                each.finish()
    return map(median, zip(*times, strict=True))


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--rounds", default=25, type=click.IntRange(min=1))
@click.option("--seconds", default=0.2, help="The shortest turn.")
def main(workloads, rounds, seconds):
    print("| Workload | One thread, ms | All, ms | Speed-up | Ceiling |\n" + "|---" * 5 + "|")
    for name in workloads or ("resnet20", "resnet18", "resnet50"):
        print(f"| {name} | {' | '.join(map(number, row_of(name, rounds, seconds)))} |", flush=True)


if __name__ == "__main__":
    main()
