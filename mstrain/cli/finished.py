"""The commands that use a finished run."""

from collections.abc import Callable
from pathlib import Path

import click

from mstrain.cli.program import UserPath, main, print_json, takes_json, takes_overrides, working

_PATH = UserPath()

_takes_run = click.argument("run", type=_PATH)
_takes_trust = click.option(
    "--allow-plugins", is_flag=True, help="Run the plugins that the run's config names."
)


def _writes(suffix: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--out", type=_PATH, required=True, metavar=f"FILE.{suffix}", help="The file to write."
    )


def _say(line: str) -> None:
    from mstrain.cli.terminal import console, literal

    console().print(literal(line), soft_wrap=True)


@main.command("eval")
@_takes_run
@takes_overrides
@click.option("--data", type=_PATH, help="Evaluate on all of this file or folder instead.")
@_takes_trust
@takes_json
def evaluate(
    run: Path, overrides: tuple[str, ...], data: Path | None, allow_plugins: bool, as_json: bool
) -> None:
    """Measure a finished run on its own evaluation data, or on other data."""
    from mstrain.cli.terminal import counted, metrics
    from mstrain.inference.load import evaluate_run

    with working():
        result = evaluate_run(run, overrides, data, allow_plugins)
    if as_json:
        print_json(result)
    else:
        _say(f"{metrics(result['eval'])} on {counted(result['eval']['samples'], 'sample')}")


@main.command()
@_takes_run
@click.argument("source", metavar="INPUT", type=_PATH)
@takes_overrides
@_writes("csv")
@_takes_trust
def predict(
    run: Path, source: Path, overrides: tuple[str, ...], out: Path, allow_plugins: bool
) -> None:
    """Write a prediction for each row or image of INPUT."""
    from mstrain.cli.terminal import counted
    from mstrain.inference import predict as prediction

    with working():
        rows = prediction.predict(run, source, out, overrides, allow_plugins)
    _say(f"Wrote {counted(rows, 'prediction')} to {out}")


@main.command()
@_takes_run
@takes_overrides
@_writes("onnx")
@_takes_trust
def export(run: Path, overrides: tuple[str, ...], out: Path, allow_plugins: bool) -> None:
    """Write a finished run's network as ONNX, for any batch size."""
    from mstrain.inference import export as exporting

    with working():
        ports = exporting.export(run, out, overrides, allow_plugins)
    _say(f"Wrote {out}")
    for name, dtype, shape, meaning in ports:
        _say(f"  {name}: {dtype} ({', '.join(shape)})" + (f", {meaning}" if meaning else ""))


@main.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=_PATH)
@_writes("html")
def report(runs: tuple[Path, ...], out: Path) -> None:
    """Write one page with the runs' curves, confusion matrices and config differences."""
    from mstrain.report import write_report

    with working():
        write_report(runs, out)
    _say(f"Wrote {out}")
