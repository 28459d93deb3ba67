"""Time a training step on the GPU beside PyTorch, eager and compiled with CUDA graphs.

    python benchmarks/gpu.py [WORKLOAD]... [--python ~/peers/bin/python]

Batches lie on the device, and only the last loss of a group of steps is read. ResNet-50 runs in
float16 with a dynamic loss scale; the others in float32, without TF32. Prints a Markdown table.
"""

import itertools
import json
import math
import statistics
import subprocess
import sys
import time

from workloads import HEADLINE, batches

BATCHES = {"tiny": 256, "mlp": 512, "lenet": 256, "pinn": 8192, "gpt": 128}
BATCHES |= {"resnet20": 256, "resnet18": 256, "resnet50": 256}
IN_HALF = {"resnet50"}
ENGINES = "mstrain", "eager", "reduce-overhead"
WARM_UP_STEPS, GROUP_STEPS, TIMED_SECONDS = 10, 20, 1.5


def with_mstrain(workload, half, _):
    from with_cells import ms, nn, objective, step_cell

    ms.context.set_context(mode=ms.context.GRAPH_MODE, device_target="GPU")

    def on_device(array):
        return ms.Tensor(array) + 0

    if not half:
        return step_cell(workload), on_device
    cell = objective(workload)
    optimizer = nn.Momentum(cell.trainable_params(), 0.01, 0.9)
    step = ms.amp.build_train_network(cell.net, optimizer, cell.loss, "O2")
    return lambda x, y: step(x, y)[0], on_device


def with_torch(workload, half, engine, device="cuda"):
    import torch
    from with_torch import momentum, objective, tensor

    torch.compiler.reset()
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    net, loss_of = objective(workload, device)
    if engine != "eager":
        loss_of = torch.compile(loss_of, mode=engine, dynamic=False)
    optimizer = momentum(net.parameters())
    scaler = torch.amp.GradScaler(device, enabled=half)

    def step(x, y):
        optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.float16, enabled=half):
            loss = loss_of(x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step, lambda array: tensor(array).to(device)


def step_milliseconds(engine, name):
    workload = HEADLINE[name].with_batch(BATCHES[name])
    build = with_mstrain if engine == "mstrain" else with_torch
    step, on_device = build(workload, name in IN_HALF, engine)
    data = itertools.cycle([tuple(map(on_device, pair)) for pair in batches(workload, 2)])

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
    """Runs in the engine's own process, and prints each figure as soon as it is known."""
    for name in names:
        try:
            print(json.dumps([name, step_milliseconds(engine, name)]), flush=True)
        except Exception as error:
            print(f"{name} {engine}: {error!r:.300}", file=sys.stderr)


def measured(python, engine, names, seconds):
    command = [python, __file__, "--serve", engine, *names]
    try:
        printed = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds).stdout
    except subprocess.TimeoutExpired as late:
        print(f"{engine}: out of time; name fewer workloads", file=sys.stderr)
        printed = late.stdout or b""
    return dict(json.loads(line) for line in printed.splitlines() if line.startswith(b'["'))


def compare(names, python, minutes):
    from speed import number

    names, deadline = names or tuple(BATCHES), time.monotonic() + 60 * minutes
    times = {}
    for engine in ENGINES:
        interpreter = sys.executable if engine == "mstrain" else python
        times[engine] = measured(interpreter, engine, names, max(deadline - time.monotonic(), 1))
    print(f"| Workload | Batch | {' | '.join(ENGINES)} | eager / mstrain | best peer / mstrain |")
    print("|---" * (len(ENGINES) + 4) + "|")
    for name in names:
        ours, eager, compiled = row = [times[engine].get(name) for engine in ENGINES]
        best = min(filter(None, (eager, compiled)), default=None)
        row += [peer / ours if peer and ours else None for peer in (eager, best)]
        print(f"| {name} | {BATCHES[name]} | {' | '.join(map(number, row))} |")
    sys.exit(len(times["mstrain"]) < len(set(names)))


def main():
    import click  # the peer's environment need not have it

    @click.command(help=__doc__)
    @click.argument("names", nargs=-1, type=click.Choice(list(BATCHES)), metavar="[WORKLOAD]...")
    @click.option("--python", default=sys.executable, help="The interpreter that has PyTorch.")
    @click.option("--minutes", default=7.5, help="Stop then, and show the figures so far.")
    def command(**options):
        compare(**options)

    command()


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
