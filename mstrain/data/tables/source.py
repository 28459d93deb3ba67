"""The sources of tables. They import the modules that need pyarrow when a table is read."""

from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

from mstrain.core import register
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.preprocessing import Preprocessing
from mstrain.data.source import EvalFraction, FileSource, RawInputs, Request, SplitRule
from mstrain.data.tables.raw_inputs import raw_inputs
from mstrain.errors import UsageError

Names: TypeAlias = list[str | int] | str
Format: TypeAlias = Literal["csv", "parquet", "excel", "jsonl"]


class TableSource(FileSource):
    """The keys that all formats share."""

    format: ClassVar[Format] = "csv"
    takes_any: ClassVar[bool] = False
    """Whether the ending of `path` may name another format."""
    sheet: str | None = None

    def __init__(
        self,
        path: Path,
        label: Names | int | None = None,
        features: Names | None = None,
        ignore: Names | None = None,
        categorical: Names | None = None,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        encoding: str = "utf-8",
        decimal: Literal["point", "comma"] | None = None,
        day_first: bool | None = None,
        match_case: bool | None = None,
        text: Names | None = None,
        split: SplitRule | dict[Literal["time", "group"], str | int] = "auto",
        test_path: Path | None = None,
        test_fraction: EvalFraction = 0.0,
        delimiter: str | None = None,
        columns: Names | None = None,
        missing: list[str] | None = None,
        date_format: str | dict[str, str] | None = None,
    ) -> None:
        if isinstance(split, dict) and len(split) != 1:
            raise UsageError("`split` takes one of `time` and `group`, with a column's name")
        delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
            raise UsageError("`delimiter` must be one plain character, such as ';', or `tab`")
        super().__init__(path, eval_path, eval_fraction, split, test_path, test_fraction)
        self.labels, self.features = listed(label), None if features is None else listed(features)
        self.ignore, self.categorical = listed(ignore), listed(categorical)
        self.text, self.columns = None if text is None else listed(text), listed(columns)
        self.encoding, self.day_first, self.match_case = encoding, day_first, match_case
        self.decimal = decimal and {"point": ".", "comma": ","}[decimal]
        self.delimiter, self.missing, self.date_format = delimiter, missing, date_format

    def provide(self, request: Request) -> Dataset:
        from mstrain.data.tables.loading import load_table

        return self.completed(load_table(self, request), request)

    def read(self, path: Path, fitted: Fitted) -> Split:
        from mstrain.data.tables.loading import read_table

        return read_table(path, self, fitted, labelled=False)

    def read_labelled(self, path: Path, fitted: Fitted) -> Split:
        from mstrain.data.tables.loading import read_table

        return read_table(path, self, fitted, labelled=True)

    def convert(self, inputs: Any, labels: Any, fitted: Fitted, labelled: bool) -> Split:
        from mstrain.data.tables.loading import convert_table

        return convert_table(inputs, labels, self, fitted, labelled)

    def raw_inputs(self, data: Preprocessing) -> RawInputs:
        return raw_inputs(data)


@register("csv")
class Csv(TableSource):
    """A table in delimited text. Numbers and dates are standardised, and categories are one-hot.

    The inputs are the `features`, by default every column but the `label`, identifiers and those
    to `ignore`. `categorical` columns are categories even where they look like numbers, and
    `text` columns are free text. `columns` names those of a file with no header, and `missing`
    lists the marks that mean empty. `decimal`, `day_first`, `match_case` and `date_format` are
    asked for where the file can be read in two ways.
    """


@register("parquet")
class Parquet(TableSource):
    """A Parquet file, read as `csv` is."""

    format = "parquet"


@register("jsonl")
class Jsonl(TableSource):
    """One JSON object a line, read as `csv` is. `label` and `text` default to those keys."""

    format = "jsonl"


@register("excel")
class Excel(TableSource):
    """A workbook, read as `csv` is. `sheet` is a name, and needed if several have cells."""

    format = "excel"

    def __init__(self, path: Path, sheet: str | None = None, **keys: Any) -> None:
        super().__init__(path, **keys)
        self.sheet = sheet


def listed(names: Names | int | None) -> list[str]:
    return [str(names)] if isinstance(names, str | int) else [str(name) for name in names or ()]
