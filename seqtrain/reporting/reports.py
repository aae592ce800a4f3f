"""One outcome as JUnit XML, JSON and Markdown."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.etree import ElementTree

from seqtrain.config.logging import ReportOptions
from seqtrain.errors import GateError, InputError
from seqtrain.reporting.record import strict
from seqtrain.storage import files

FORMAT = 1

Outcome = Literal["passed", "failed", "skipped", "error"]
Table = Sequence[Sequence[str]]
"""Rows of cells; the first is the heading."""


@dataclass(frozen=True)
class Case:
    """One thing that was judged: a gate, a quantity or a set-up."""

    name: str
    outcome: Outcome
    message: str
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Report:
    command: str
    status: int
    summary: str
    cases: list[Case]
    table: Table
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Figures for scripts; only the JSON report holds them."""


def conclude(report: Report, options: ReportOptions) -> None:
    """Print and write a report, and end the command with its status."""
    write_reports(report, options)
    print(as_text(report))
    if report.status:
        sys.stdout.flush()
        raise GateError(report.summary)
    print(report.summary)


def check_destinations(options: ReportOptions, inputs: Sequence[str] = ()) -> None:
    """Refuse a report that cannot be written before the work, not after it."""
    taken = {os.path.abspath(path) for path in inputs}
    for path in (options.junit_xml, options.json, options.markdown):
        if path is None:
            continue
        check_destination(path)
        if os.path.abspath(path) in taken:
            raise InputError("a report would overwrite this file.", "Give it another name.", path)
        taken.add(os.path.abspath(path))


def check_destination(path: str) -> None:
    if files.is_remote(path):
        return
    nearest = target = os.path.abspath(files.local_path(path))
    if os.path.isdir(nearest) or path.endswith("/"):
        raise InputError("this is a folder.", "Name a file.", path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    is_blocked = nearest != target and not os.path.isdir(nearest)
    if is_blocked or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write in {nearest}.", "Choose another place.", path)


def write_reports(report: Report, options: ReportOptions) -> None:
    formats = ((options.junit_xml, _junit), (options.json, _json), (options.markdown, _markdown))
    for path, render in formats:
        if path is not None:
            files.write_bytes(path, render(report).encode(errors="backslashreplace"))


def as_text(report: Report) -> str:
    widths = [max(map(len, column)) for column in zip(*report.table, strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in report.table]
    return printable("\n".join([*rows, "", *report.notes]).rstrip())


def _json(report: Report) -> str:
    head = {"format": FORMAT, "command": report.command, "status": report.status}
    cases = [vars(case) for case in report.cases]
    body = {"passed": report.status == 0, "summary": report.summary, "cases": cases}
    return json.dumps(strict(head | body | report.details), indent=2, allow_nan=False) + "\n"


def _junit(report: Report) -> str:
    outcomes = [case.outcome for case in report.cases]
    name = f"seqtrain.{report.command}"
    counts = {
        "tests": str(len(outcomes)),
        "failures": str(outcomes.count("failed")),
        "errors": str(outcomes.count("error")),
        "skipped": str(outcomes.count("skipped")),
        "time": f"{sum(case.seconds for case in report.cases):.3f}",
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name)
    for case in report.cases:
        labels = {"classname": name, "name": printable(case.name), "time": f"{case.seconds:.3f}"}
        element = ElementTree.SubElement(suite, "testcase", labels)
        message = printable(case.message)
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = message
        else:
            tag = "failure" if case.outcome == "failed" else case.outcome
            ElementTree.SubElement(element, tag, message=message.partition("\n")[0]).text = message
    ElementTree.SubElement(suite, "system-out").text = as_text(report)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def printable(text: str) -> str:
    """XML has no way to hold most control characters."""
    return re.sub("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _markdown(report: Report) -> str:
    verdict = "passed" if report.status == 0 else f"failed (exit status {report.status})"
    rows = ["| " + " | ".join(map(_literal, row)) + " |" for row in report.table]
    rows.insert(1, "|" + " --- |" * len(report.table[0]))
    notes = [f"- {_literal(note)}" for note in report.notes]
    title = f"### seqtrain {report.command}: {verdict}"
    parts = [title, _literal(report.summary), "\n".join(rows), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _literal(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&~#@$!])", r"\\\1", " ".join(printable(text).split()))
