"""Elements whose text and attributes are escaped when they are written, and so stay text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

COLOURS = 8
"""The number of colours in the style sheet. Later runs are drawn in grey."""


def tag(name: str, *children: Element | str, **attributes: object) -> Element:
    """An attribute `class_` becomes `class`, and `text_anchor` becomes `text-anchor`."""
    spelt = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, spelt)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def run_class(position: int) -> str:
    return f"run{position}" if position < COLOURS else "faint"


def run_label(position: int, name: str) -> Element:
    return tag("span", tag("i", class_=f"swatch {run_class(position)}"), tag("bdi", name))


def table(headers: Iterable[Element | str], rows: Iterable[Element], kind: str) -> Element:
    head = tag("tr", *(each if isinstance(each, Element) else tag("th", each) for each in headers))
    return tag("div", tag("table", head, *rows, class_=kind), class_="scrolls")


def with_code(sentence: str) -> Element:
    """A paragraph of our own words, in which backquotes mark names."""
    parts = enumerate(sentence.split("`"))
    return tag("p", *(tag("code", part) if place % 2 else part for place, part in parts))
