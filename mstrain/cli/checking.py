"""What `check` prints."""

from collections.abc import Sequence

from mstrain.cli.terminal import console, counted, literal, table
from mstrain.train.build.dry_run import CellSummary
from mstrain.train.build.experiment import Experiment


def show_cells(experiment: Experiment, cells: Sequence[CellSummary]) -> None:
    network, *inner = cells
    shown = table("cell", "type", "output", "dtype", "parameters", numbers=("parameters",))
    # A list's own row would only repeat its last cell's.
    for cell in inner if network.type == "Sequential" else cells:
        shown.add_row(
            literal(cell.path or "network"),
            literal(cell.type),
            ", ".join(str(output.shape) for output in cell.outputs),
            ", ".join(output.dtype.name for output in cell.outputs),
            f"{cell.parameters:,}",
            style="dim" if not cell.parameters else None,
        )
    dataset, output = experiment.dataset, console()
    held_out = "none" if dataset.eval is None else f"{len(dataset.eval):,}"
    output.print(shown)
    output.print(
        f"\n{counted(network.parameters, 'parameter')} to train,"
        f" on batches of {experiment.batch[0].shape}, for {counted(experiment.steps, 'step')}."
        f"\n{counted(len(dataset.train), 'sample')} for training and {held_out} for evaluation."
    )
    if parallel := experiment.config.parallel:
        output.print(f"The step divides among {counted(parallel.device_num, 'rank')}.")
    output.print("The config is valid.", style="green")
