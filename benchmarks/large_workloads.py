"""The sizes of the transformers in large.py, their data, and how a step is timed."""

import json
import math
import resource
import statistics
import sys
from time import perf_counter
from typing import NamedTuple

import numpy as np

CLASSES = 10
WORKLOADS = {
    "distilgpt2": "decoder,6,768,12,50257,4,128",
    "minilm": "encoder,6,384,12,30522,32,64",
    "vit": "patches,12,384,6,768,8,197",
    "long": "decoder,4,256,4,8000,1,4096",
}


class Workload(NamedTuple):
    """A decoder predicts each token with its embedding's matrix. The others classify the first."""

    kind: str
    layers: int
    width: int
    heads: int
    vocabulary: int
    batch: int
    length: int

    @staticmethod
    def named(name):
        kind, *sizes = WORKLOADS.get(name, name).split(",")
        return Workload(kind, *map(int, sizes))

    def data(self):
        rng, shape = np.random.default_rng(0), (self.batch, self.length)
        if self.kind == "patches":
            inputs = rng.standard_normal((*shape, self.vocabulary), np.float32)
        else:
            inputs = rng.integers(0, self.vocabulary, shape, np.int32)
        if self.kind == "decoder":
            return inputs, rng.integers(0, self.vocabulary, math.prod(shape), np.int32)
        return inputs, rng.integers(0, CLASSES, self.batch, np.int32)


def time_steps(build):
    """Take ENGINE WORKLOAD DTYPE SECONDS from the command line, and print the figures."""
    engine, name, dtype, seconds = sys.argv[1:]
    started = perf_counter()
    step = build(Workload.named(name), dtype, engine)
    step()
    first = perf_counter() - started
    step()
    times, deadline = [], perf_counter() + float(seconds)
    while len(times) < 3 or perf_counter() < deadline:
        before, loss = perf_counter(), step()
        times.append(perf_counter() - before)
    if not math.isfinite(loss):
        sys.exit(f"the loss is {loss}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps([round(1e3 * statistics.median(times)), round(first, 1), peak]))
