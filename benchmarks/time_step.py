"""Time one engine on one workload: time_step.py ENGINE:VARIANT WORKLOAD.

Steps for as many seconds as each line of input says. After the first step, and after each such
turn, it prints its figures so far as JSON. A step reads its loss back, so nothing stays queued.
"""

import importlib
import itertools
import json
import math
import os
import resource
import statistics
import sys
import time


def main():
    started = time.perf_counter()
    workloads = importlib.import_module("workloads")
    (engine, variant), workload = sys.argv[1].split(":"), workloads.WORKLOADS[sys.argv[2]]
    os.environ["ENGINE"] = engine
    module = f"with_{engine}" if engine in ("torch", "jax") else "with_cells"
    step, tensor = importlib.import_module(module).build(workload, variant)
    data = itertools.cycle([tuple(map(tensor, pair)) for pair in workloads.batches(workload)])
    step(*next(data))
    figures, times = {"first_step_s": time.perf_counter() - started}, []
    step(*next(data))
    print(json.dumps(figures), flush=True)
    for line in sys.stdin:
        now = time.perf_counter()
        deadline, first = now + float(line), len(times)
        while now < deadline:
            before, loss = time.perf_counter(), step(*next(data))
            now = time.perf_counter()
            times.append(now - before)
        if not math.isfinite(loss):
            sys.exit(f"the loss is {loss}")
        figures["step_ms"] = 1e3 * statistics.median(times)
        figures["turn_ms"] = 1e3 * statistics.median(times[first:])
        figures["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
