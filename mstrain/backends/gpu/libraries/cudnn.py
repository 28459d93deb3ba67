"""What convolution and attention share of cuDNN's graph front end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mstrain.core.dtypes import DType, bfloat16, float16, float32, float64, widened
from mstrain.errors import RunError

DATA_TYPES = {float16: "HALF", bfloat16: "BFLOAT16", float32: "FLOAT", float64: "DOUBLE"}


class PlannedGraph:
    """`device` is what tells the front end about the GPU: a `handle`, or else a description."""

    workspace_bytes: int

    def __init__(self, cudnn: Any, dtype: DType, device: dict[str, Any]) -> None:
        self._cudnn, self._handle = cudnn, device.get("handle")
        stored, summed = (getattr(cudnn.data_type, DATA_TYPES[t]) for t in (dtype, widened(dtype)))
        self._graph = cudnn.pygraph(
            io_data_type=stored, intermediate_data_type=summed, compute_data_type=summed, **device
        )
        self._places: dict[Any, tuple[int, int]] = {}
        """For each tensor, which of a call's buffers holds it, and from which byte."""

    def __call__(self, addresses: Sequence[int], workspace: int) -> None:
        operands = {x: addresses[buffer] + start for x, (buffer, start) in self._places.items()}
        self._graph.execute(operands, workspace, handle=self._handle)

    def _plan(self, wanted: str, shunned: Sequence[str] = (), most_workspace: int = 0) -> None:
        """Take the heuristics' first algorithm that has none of the `shunned` numerical notes."""
        cudnn, graph = self._cudnn, self._graph
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            # Deselecting works only on plans that exist already.
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in shunned])
            if most_workspace:
                graph.deselect_workspace_greater_than(most_workspace)
            graph.check_support()
            graph.build_plans()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"this GPU has no {wanted}: {reason}") from error
        self.workspace_bytes = graph.get_workspace_size()
