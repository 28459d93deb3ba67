"""A confusion matrix as a shaded table."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from mstrain.report.markup import tag

MOST_CLASSES = 20


def matrix(counts: Counter[tuple[int, int]], class_names: Sequence[str]) -> list[Element]:
    totals, mistakes = Counter[int](), Counter[int]()
    for (true, predicted), count in counts.items():
        totals[true] += count
        for each in true, predicted:
            mistakes[each] += count * (true != predicted)
    classes = sorted(each for each, _ in mistakes.most_common(MOST_CLASSES))

    def name(number: int) -> str:
        text = class_names[number] if number < len(class_names) else str(number)
        return text if text.strip() and text.isprintable() else repr(text)

    def cell(true: int, predicted: int) -> Element:
        if not (count := counts[true, predicted]):
            return tag("td")
        share = count / totals[true]
        return tag(
            "td",
            f"{count:,}",
            class_="right" if true == predicted else "wrong",
            style=f"--share: {share**0.5:.2f}",
            title=f"{share:.1%} of {name(true)} taken for {name(predicted)}",
        )

    def header(number: int) -> Element:
        return tag("th", tag("span", name(number)), title=name(number))

    upright = " upright" if any(len(name(each)) > 4 for each in classes) else ""
    head = tag("tr", tag("td"), *map(header, classes), tag("td", "recall"), class_=f"top{upright}")
    table = tag("table", head, class_="matrix")
    for true in classes:
        recall = f"{counts[true, true] / totals[true]:.1%}" if totals[true] else ""
        cells = (cell(true, predicted) for predicted in classes)
        table.append(tag("tr", header(true), *cells, tag("td", recall, class_="recall")))
    if len(mistakes) <= MOST_CLASSES:
        return [table]
    return [table, tag("p", f"The {MOST_CLASSES} most confused of {len(mistakes):,} classes.")]
