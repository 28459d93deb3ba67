"""Check a clone on a GPU host that may be offline: a smoke test, all GPU tests, the benchmark.

    python benchmarks/gpu_check.py --wheels wheels --out results [STAGE]...

Each stage gets a share of the time, and writes its log as it goes. None stops the others. This
needs only Python and pip, and installs gpu_pack.py's wheels into a temporary folder.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
SHARES = {"smoke": 1, "tests": 3, "benchmark": 5}
GRACE_SECONDS = 10


def command_of(stage, seconds, options):
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-rfE"]
    # Workers outlive each other's crashes, and a failed kernel spoils only its own process.
    pytest += ["-p", "no:cacheprovider", "--continue-on-collection-errors", f"-n{options.jobs}"]
    benchmark = [sys.executable, "benchmarks/gpu.py", f"--python={options.python}"]
    return {
        "smoke": [*pytest, "tests/backends/gpu/test_smoke.py"],
        "tests": [*pytest, "tests/backends/gpu", "--ignore=tests/backends/gpu/test_smoke.py"],
        "benchmark": [*benchmark, f"--minutes={max(seconds - GRACE_SECONDS, 1) / 60}"],
    }[stage]


def outcome_of(command, seconds, log):
    """A late command is interrupted first, so that pytest still tells what has failed."""
    streams = {"stdout": log, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_stages(options):
    deadline, outcomes = time.monotonic() + 60 * options.minutes, []
    with (options.out / "host.txt").open("w") as log:
        for command in ["nvidia-smi"], [sys.executable, "-m", "pip", "list"]:
            with suppress(FileNotFoundError):
                outcome_of(command, 20, log)
    for place, stage in enumerate(options.stages):
        started, path = time.monotonic(), options.out / f"{stage}.txt"
        share = SHARES[stage] / sum(SHARES[each] for each in options.stages[place:])
        seconds = max((deadline - started) * share, 1)
        with path.open("w") as log:
            outcomes.append(outcome_of(command_of(stage, seconds, options), seconds, log))
        where = " on the emulation" * options.rehearse
        verdict = f"{stage}{where}: {outcomes[-1]} after {time.monotonic() - started:.0f} s"
        with (options.out / "summary.txt").open("a" if place else "w") as summary:
            print(verdict, file=summary)
        last = path.read_text(errors="replace").splitlines()[-15:]
        print(*(line[:200] for line in last), verdict, "", sep="\n", flush=True)
    return any(outcome != "passed" for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(SHARES))
    parser.add_argument("--wheels", type=Path, help="the folder that gpu_pack.py filled")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the logs")
    parser.add_argument("--minutes", type=float, default=9, help="for all stages together")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8), help="for the tests")
    parser.add_argument("--python", default=sys.executable, help="the interpreter with PyTorch")
    parser.add_argument("--rehearse", action="store_true", help="use the tests' emulated GPU")
    options = parser.parse_args()
    options.stages = options.stages or list(SHARES)
    if unknown := set(options.stages) - set(SHARES):
        parser.error(f"no stage is called {min(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as packages:
        if options.wheels:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
            wheels = sorted(options.wheels.glob("*.whl"))
            subprocess.run([*pip, "--no-compile", "--target", packages, *wheels])
        paths = str(ROOT), packages, os.environ.get("PYTHONPATH")
        os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
        if options.rehearse:
            os.environ["MSTRAIN_EMULATE_GPU"] = "1"
        return run_stages(options)


if __name__ == "__main__":
    sys.exit(main())
