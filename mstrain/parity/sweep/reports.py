"""A sweep's results for a CI service: JUnit XML and Markdown."""

import re
from xml.etree import ElementTree

from mstrain.parity.sweep.results import Result, Results
from mstrain.system.quoting import one_line, printable


def junit(results: Results) -> str:
    """Return JUnit XML, in which every case that fails the sweep is a failure or an error."""
    suite = ElementTree.Element("testsuite", name="mstrain parity")
    for result in results:
        case = result.case
        attributes = {"classname": case.kind, "name": case.label}
        element = ElementTree.SubElement(
            suite, "testcase", attributes, time=f"{result.seconds:.3f}"
        )
        if result.status != "passed":
            tag = "failure" if result.verdict else "error" if result.is_fatal else "skipped"
            message = printable(_headline(result))
            body = ElementTree.SubElement(element, tag, message=message)
            body.text = printable(f"{result.reason}\n{case.command}")
    if not results.passed and not any(result.is_fatal for result in results):
        element = ElementTree.SubElement(suite, "testcase", classname="parity", name="the sweep")
        ElementTree.SubElement(element, "error", message=results.summary())
    for name, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("tests", str(len(suite)))
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, "unicode")}\n'


def markdown(results: Results) -> str:
    kinds, rows = results.grid()
    lines = [f"## mstrain parity {'passed' if results.passed else 'failed'}", "", results.summary()]
    if rows:
        lines += ["", _row("Config", *kinds), _row(*["---"] * (len(kinds) + 1))]
    for label, row in rows.items():
        marks = {"passed": "passed", "failed": "**failed**", "skipped": "_skipped_"}
        statuses = (marks[row[kind].status] if kind in row else "" for kind in kinds)
        lines.append(_row(_code(label).replace("|", r"\|"), *statuses))
    for result in results:
        if result.status == "failed":
            lines += ["", f"### {result.case.kind} {_code(result.case.label)}"]
            lines += ["", _block(result.reason), "", "To repeat:", "", _block(result.case.command)]
    skips = dict.fromkeys(_headline(result) for result in results if result.status == "skipped")
    if skips:
        lines += ["", "### Skipped", "", *(f"- {_code(reason)}" for reason in skips)]
    return "\n".join(lines) + "\n"


def _headline(result: Result) -> str:
    line = result.reason.partition("\n")[0]
    required = result.status == "skipped" and result.is_fatal
    return f"skipped, and not `optional`: {line}" if required else line


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Wrap text in a Markdown code span, which disables markup, mentions and links."""
    line = one_line(text)
    return f"{_fence(line, 1)} {line} {_fence(line, 1)}" if "`" in line else f"`{line}`"


def _block(text: str) -> str:
    return f"{_fence(text, 3)}\n{printable(text)}\n{_fence(text, 3)}"
