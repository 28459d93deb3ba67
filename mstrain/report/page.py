"""The report's page. It has no script, and loads nothing."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

from mstrain.core.registry import lookup
from mstrain.report.charts import chart
from mstrain.report.markup import run_label, tag
from mstrain.report.matrix import matrix
from mstrain.report.runs import STEP_CURVES, ReportedRun, number_at, score_paths

Runs: TypeAlias = Sequence[ReportedRun]

MOST_CHARACTERS = 200
POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_plain: Callable[[float], str] = "{:.4g}".format
_whole: Callable[[float], str] = "{:,.0f}".format
_RESULTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "train.loss": ("training loss", _plain),
    "steps": ("steps", _whole),
    "seconds": ("seconds", "{:,.1f}".format),
    "samples_per_second": ("samples/s", _whole),
}
_CHARTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "train.loss": ("Training loss, mean of each epoch", _plain),
    "loss": ("Training loss", _plain),
    "learning_rate": ("Learning rate", _plain),
    "loss_scale": ("Loss scale", "{:.6g}".format),
}
_TITLES = {"r2": "R²", "iou": "IoU", "f1": "F1"} | {x: x.upper() for x in ("rmse", "mae", "auc")}


def _title(path: str) -> str:
    name = path.removeprefix("eval.")
    return _TITLES.get(name, name.replace("_", " "))


def _percent(share: float) -> str:
    return f"{share * 100:.4g}%"


def _is_share(path: str) -> bool:
    return getattr(lookup("metric", path.removeprefix("eval.")), "is_share", False)


def render(runs: Runs) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"mstrain: {title}"),
        tag("style", Path(__file__).with_name("style.css").read_text("utf-8")),
    )
    body = tag("body", tag("h1", title), _results(runs))
    body.extend([*_curves(runs), *_confusions(runs), *_configs(runs)])
    page = tag("html", head, body, lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _table(
    headers: Iterable[Element | str], rows: Iterable[Iterable[Element]], kind: str
) -> Element:
    lines = [tag("tr", *(tag("th", each) for each in headers)), *(tag("tr", *row) for row in rows)]
    return tag("div", tag("table", *lines, class_=kind), class_="scrolls")


def _labels(runs: Runs) -> list[Element]:
    return [run_label(position, run.name) for position, run in enumerate(runs)]


def _results(runs: Runs) -> Element:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        path: (_title(path), "{:.2%}".format if _is_share(path) else _plain)
        for run in runs
        for path in score_paths(run.summary)
    }
    columns |= {"eval.loss": ("evaluation loss", _plain)} | _RESULTS
    paths = [path for path in columns if any(number_at(r.summary, path) is not None for r in runs)]
    rows = []
    for label, run in zip(_labels(runs), runs, strict=True):
        values = {path: number_at(run.summary, path) for path in paths}
        cells = [tag("td", "" if x is None else columns[path][1](x)) for path, x in values.items()]
        unfinished = [tag("td", "not finished", colspan=len(paths) or 1, class_="muted")]
        rows.append([tag("th", label), *(unfinished if run.summary is None else cells)])
    return _table(["run", *(columns[path][0] for path in paths)], rows, "results")


def _curves(runs: Runs) -> list[Element]:
    scores: dict[str, tuple[str, Callable[[float], str]]] = {
        path: (f"Evaluation {_title(path)}", _percent if _is_share(path) else "{:.6g}".format)
        for run in runs
        for path in run.curves
        if path.startswith("eval.")
    }
    charts = [
        chart(
            title,
            "step" if path in STEP_CURVES else "epoch",
            [(run.name, run.curves.get(path, [])) for run in runs],
            shown,
            may_be_logarithmic="loss" in path,
        )
        for path, (title, shown) in (scores | _CHARTS).items()
        if any(path in run.curves for run in runs)
    ]
    if not charts:
        return []
    legend = tag("p", *_labels(runs), class_="legend")
    return [tag("h2", "Curves"), legend, tag("div", *charts, class_="charts")]


def _confusions(runs: Runs) -> list[Element]:
    figures = []
    for label, run in zip(_labels(runs), runs, strict=True):
        if isinstance(run.confusion, str):
            content = [tag("p", f"Not available: {run.confusion}")]
        elif run.confusion is not None:
            content = matrix(run.confusion, run.class_names)
        else:
            continue
        figures.append(tag("figure", tag("figcaption", label), *content, class_="scrolls"))
    if not figures:
        return []
    guide = tag("p", "On the evaluation data. Rows are true classes, and columns predicted ones.")
    return [tag("h2", "Confusion"), guide, tag("div", *figures, class_="matrices")]


def _configs(runs: Runs) -> list[Element]:
    paths = _grouped(path for run in runs for path in run.settings)
    agreed = {path: len({run.settings.get(path) for run in runs}) == 1 for path in paths}
    shared = [path for path in paths if agreed[path]]
    differing = [path for path in paths if not agreed[path]]

    def rows(chosen: list[str], of: Runs) -> list[list[Element]]:
        return [[tag("th", path), *(_setting(run, path) for run in of)] for path in chosen]

    common = _table(["key", "value"], rows(shared, runs[:1]), "config")
    if len(runs) == 1:
        return [tag("h2", "Config"), common]
    differences = tag("p", "The configs are the same.")
    if differing:
        differences = _table(["key", *_labels(runs)], rows(differing, runs), "config")
    folded = tag("details", tag("summary", "The keys on which all runs agree"), common)
    return [tag("h2", "Config differences"), differences, folded]


def _grouped(paths: Iterable[str]) -> list[str]:
    """Return the distinct paths, grouped by their first part and else in the order given."""
    places: dict[str, int] = {}

    def place(path: str) -> list[int]:
        prefixes = accumulate(path.split("."), "{}.{}".format)
        return [places.setdefault(prefix, len(places)) for prefix in prefixes]

    return sorted(dict.fromkeys(paths), key=place)


def _setting(run: ReportedRun, path: str) -> Element:
    if (value := run.settings.get(path)) is None:
        return tag("td", "not set", class_="muted")
    return tag("td", value if len(value) <= MOST_CHARACTERS else f"{value[:MOST_CHARACTERS]} ...")
