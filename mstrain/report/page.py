"""The report's page. It has no script, and loads nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

from mstrain.report.charts import chart
from mstrain.report.details import details
from mstrain.report.finding import Found
from mstrain.report.markup import COLOURS, run_label, table, tag
from mstrain.report.ranking import APART, Ranking, differing, grouped, rankings, spelt
from mstrain.report.runs import STEP_CURVES, ReportedRun
from mstrain.report.scores import standings, tick_format, title
from mstrain.report.searches import search_section

Runs: TypeAlias = Sequence[ReportedRun]

MOST_CHARACTERS = 200
OPEN_DETAILS = 3
POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_plain: Callable[[float], str] = "{:.4g}".format
_CHARTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "train.loss": ("Training loss, mean of each epoch", _plain),
    "loss": ("Training loss", _plain),
    "learning_rate": ("Learning rate", _plain),
    "loss_scale": ("Loss scale", "{:.6g}".format),
}


def render(found: Found, sort: str | None) -> str:
    runs, groups = found.runs, rankings(found.runs, sort)
    names = [*found.searches, *(run.name for run in runs)]
    name = names[0] if names and len(runs) < 2 else f"{len(runs):,} runs"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"mstrain: {name}"),
        tag("style", Path(__file__).with_name("style.css").read_text("utf-8")),
    )
    body = tag("body", tag("h1", name), *([tag("p", APART)] if len(groups) > 1 else []))
    for ranking in groups:
        body.extend([tag("h2", ranking.data), *standings(ranking)])
    for search in found.searches.items():
        body.extend(search_section(*search))
    for ranking in groups:
        where = f": {ranking.data}" if len(groups) > 1 else ""
        body.extend([*_curves(ranking.runs, where), *_details(ranking, where)])
    body.extend(_configs(groups))
    page = tag("html", head, body, lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _curves(runs: Runs, where: str) -> list[Element]:
    scores = {
        path: (f"Evaluation {title(path)}", tick_format(path))
        for run in runs
        for path in run.curves
        if path.startswith("eval.")
    }
    charts = [
        chart(
            caption,
            "step" if path in STEP_CURVES else "epoch",
            [(run.name, run.curves.get(path, [])) for run in runs],
            shown,
            may_be_logarithmic="loss" in path or (path == "learning_rate" and len(runs) > COLOURS),
        )
        for path, (caption, shown) in (scores | _CHARTS).items()
        if any(path in run.curves for run in runs)
    ]
    if not charts:
        return []
    names = [run.name for run in runs[:COLOURS]]
    names += [f"the other {len(runs) - COLOURS:,}"] if len(runs) > COLOURS else []
    legend = tag("p", *(run_label(*each) for each in enumerate(names)), class_="legend")
    return [tag("h2", f"Curves{where}"), legend, tag("div", *charts, class_="charts")]


def _details(ranking: Ranking, where: str) -> list[Element]:
    shown = [details(*each) for each in enumerate(ranking.runs[:COLOURS])]
    if not any(shown):
        return []
    parts = [tag("h2", f"On the evaluation data{where}")]
    parts += [part for each in shown[:OPEN_DETAILS] for part in each]
    if later := [part for each in shown[OPEN_DETAILS:] for part in each]:
        parts.append(tag("details", tag("summary", "The next best runs"), *later))
    return parts


def _configs(groups: Sequence[Ranking]) -> list[Element]:
    if not (runs := [run for ranking in groups for run in ranking.runs]):
        return []

    def rows(paths: list[str], of: Runs) -> list[Element]:
        return [tag("tr", tag("th", x), *(_setting(run, x) for run in of)) for x in paths]

    varied = differing(runs)
    shared = [path for path in grouped(runs[0].settings) if path not in varied]
    common = table(["key", "value"], rows(shared, runs[:1]), "config")
    if len(runs) == 1:
        return [tag("h2", "Config"), common]
    placed = [each for ranking in groups for each in enumerate(ranking.runs[:COLOURS])]
    best, differences = [run for _, run in placed], tag("p", "The configs are the same.")
    if paths := differing(best):
        labels = (tag("th", run_label(position, run.name)) for position, run in placed)
        differences = table(["key", *labels], rows(paths, best), "config")
    heading = "Config differences" + " of the best runs" * (len(best) < len(runs))
    folded = tag("details", tag("summary", "The keys on which all runs agree"), common)
    return [tag("h2", heading), differences, folded]


def _setting(run: ReportedRun, path: str) -> Element:
    if path not in run.settings:
        return tag("td", "not set", class_="muted")
    value = spelt(run.settings[path])
    return tag("td", value if len(value) <= MOST_CHARACTERS else f"{value[:MOST_CHARACTERS]} ...")
