"""How much of the bare step's rate a whole run delivers, with its shuffling, batches and logging.

    python benchmarks/run_rate.py

The run's rate is the one in its summary. The bare step cycles through four batches. The two take
turns, and the share is the median of the rounds.
"""

from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import click

import mstrain
from mstrain.config import load
from mstrain.train.build.experiment import assembled

BATCH = 64
CASES = {"lenet5": ([1, 28, 28], 60_000, 900), "resnet20": ([3, 32, 32], 10_000, 30)}
"""The shape of a sample, how many there are, and the steps of a turn."""


def bare_rate(config, steps):
    with assembled(load(config)) as experiment:
        batches = list(islice(experiment.batches(1), 4))
        experiment.step(*batches[0])
        started = perf_counter()
        for batch in islice(cycle(batches), steps):
            float(experiment.step(*batch))
        return steps * BATCH / (perf_counter() - started)


@click.command(help=__doc__)
@click.option("--rounds", default=15, type=click.IntRange(min=1))
def main(rounds):
    print("| Network | Bare step, samples a second | Run | Share |\n" + "|---" * 4 + "|")
    for name, (shape, samples, steps) in CASES.items():
        data = {"type": "random", "samples": samples, "input_shape": shape, "classes": 10}
        config = {
            "data": data | {"batch_size": BATCH},
            "network": {"type": name},
            "loss": "CrossEntropyLoss",
            "optimizer": {"type": "Momentum", "learning_rate": 0.01},
            "train": {"steps": steps},
        }
        with TemporaryDirectory() as folder:
            rates = []
            for turn in range(rounds):
                bare = bare_rate(config, steps)
                run = mstrain.run(config, out=Path(folder, str(turn)))["samples_per_second"]
                rates.append((bare, run, run / bare))
        bare, run, share = map(median, zip(*rates, strict=True))
        print(f"| {name} | {bare:,.0f} | {run:,.0f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
