"""What a network needs to know of its data, which a run keeps for when the data is gone."""

from __future__ import annotations

from dataclasses import dataclass

from mstrain.core.dtypes import as_dtype
from mstrain.core.shapes import Spec
from mstrain.data.dataset import Fitted


@dataclass(frozen=True)
class DataInfo:
    """The fields mean what a `Dataset`'s do."""

    sample: tuple[Spec, ...]
    """One sample's input, and then its label if it has one."""
    classes: int | None
    class_names: tuple[str, ...] | None
    label_scale: tuple[float, float] | None
    full_scale: float | None
    fitted: Fitted

    @staticmethod
    def read(fitted: Fitted) -> DataInfo:
        """From `Dataset.fitted`, which is also the `data` of `run.json`."""
        columns = [fitted["input"], *([fitted["label"]] if "label" in fitted else [])]
        names, scale = fitted["class_names"], fitted["label_scale"]
        return DataInfo(
            sample=tuple(Spec(tuple(each["shape"]), as_dtype(each["dtype"])) for each in columns),
            classes=fitted["classes"],
            class_names=tuple(names) if names else None,
            label_scale=(scale[0], scale[1]) if scale else None,
            full_scale=fitted["full_scale"],
            fitted=fitted,
        )

    def specs(self, rows: int) -> tuple[Spec, ...]:
        """What a batch of `rows` samples looks like."""
        return tuple(Spec((rows, *shape), dtype) for shape, dtype in self.sample)
