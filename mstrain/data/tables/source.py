"""The `csv` source. It imports the modules that need pyarrow when a table is read."""

from pathlib import Path
from typing import Any, Literal, TypeAlias

from mstrain.core import register
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.preprocessing import Preprocessing
from mstrain.data.source import EvalFraction, FileSource, RawInputs, Request, SplitRule
from mstrain.data.tables.raw_inputs import raw_inputs

Names: TypeAlias = list[str | int] | str


@register("csv")
class Csv(FileSource):
    """A table with a header. Numbers and dates are standardised, and text is one-hot encoded.

    The inputs are the `features`, by default every column but the `label` and those to `ignore`.
    `categorical` columns are text even where they look like numbers. `decimal`, `day_first` and
    `match_case` are asked for where the file can be read in two ways.
    """

    def __init__(
        self,
        path: Path,
        label: str | None = None,
        features: Names | None = None,
        ignore: Names | None = None,
        categorical: Names | None = None,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        encoding: str = "utf-8",
        decimal: Literal["point", "comma"] | None = None,
        day_first: bool | None = None,
        match_case: bool | None = None,
        split: SplitRule = "auto",
        test_path: Path | None = None,
        test_fraction: EvalFraction = 0.0,
    ) -> None:
        super().__init__(path, eval_path, eval_fraction, split, test_path, test_fraction)
        self.label, self.features = label, None if features is None else _listed(features)
        self.ignore, self.categorical = _listed(ignore), _listed(categorical)
        self.encoding, self.day_first, self.match_case = encoding, day_first, match_case
        self.decimal = decimal and {"point": ".", "comma": ","}[decimal]

    def provide(self, request: Request) -> Dataset:
        from mstrain.data.tables.loading import load_table

        return self.completed(load_table(self.path, self, self.divide, request), request)

    def read(self, path: Path, fitted: Fitted) -> Split:
        from mstrain.data.tables.loading import read_table

        return read_table(path, self, fitted, labelled=False)

    def read_labelled(self, path: Path, fitted: Fitted) -> Split:
        from mstrain.data.tables.loading import read_table

        return read_table(path, self, fitted, labelled=True)

    def convert(self, inputs: Any, labels: Any, fitted: Fitted, labelled: bool) -> Split:
        from mstrain.data.tables.frames import Frame
        from mstrain.data.tables.loading import read_rows

        return read_rows(Frame.of(inputs, labels, fitted["label_column"]), self, fitted, labelled)

    def raw_inputs(self, data: Preprocessing) -> RawInputs:
        return raw_inputs(data)


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]
