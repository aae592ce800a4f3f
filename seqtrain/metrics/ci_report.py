"""Writes the CI reports of the commands as text, JUnit, JSON and Markdown."""

import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from xml.etree import ElementTree

from seqtrain.config.metrics import ReportOptions, title_of
from seqtrain.errors import GateError, InputError, SeqtrainError
from seqtrain.io import files
from seqtrain.io.outputs import open_output
from seqtrain.io.permissions import Sources
from seqtrain.metrics.entries import Entry, EpochEntry, Reporter, ResultEntry, RunEntry, ValidEntry
from seqtrain.metrics.metrics_file import line_of, strict
from seqtrain.urls import redact

logger = logging.getLogger(__name__)

_FORMAT = 1

Outcome = Literal["passed", "failed", "skipped", "error"]
Table = Sequence[Sequence[str]]
"""A table is a sequence of rows. The first row is the heading."""


@dataclass(frozen=True)
class Case:
    """One test case: a gate, a quantity or a set-up."""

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
    more_tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """These values are for scripts, and only the JSON report holds them."""

    def redacted(self) -> "Report":
        cases = [Case(**redact(vars(case))) for case in self.cases]
        return replace(Report(**redact(vars(self))), cases=cases)


def check_destinations(options: ReportOptions) -> None:
    """Refuse a report that cannot be written, before the command does its work."""
    for path in (options.junit_xml, options.json, options.markdown):
        if path is not None:
            check_destination(path)


def check_destination(path: str) -> None:
    if files.is_remote(path):
        return
    nearest = target = os.path.realpath(files.local_path(path))
    if os.path.isdir(nearest) or path.endswith("/"):
        raise InputError("this is a folder.", "Name a file.", path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    is_blocked = nearest != target and not os.path.isdir(nearest)
    if is_blocked or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write in {nearest}.", "Choose another place.", path)


def conclude(report: Report, options: ReportOptions, sources: Sources = ()) -> None:
    """Print and write a report, and end the command with its status."""
    report = report.redacted()
    try:
        _write_reports(report, options, sources)
    finally:
        encoding = sys.stdout.encoding or "utf-8"
        print(_as_text(report).encode(encoding, "backslashreplace").decode(encoding))
    if report.status:
        sys.stdout.flush()
        raise GateError(report.summary)
    print(report.summary)


def _write_reports(report: Report, options: ReportOptions, sources: Sources = ()) -> None:
    """Try every report. A failed write is raised only if the command itself has succeeded."""
    formats = (
        (options.junit_xml, _as_junit),
        (options.json, _as_json),
        (options.markdown, _as_markdown),
    )
    failures = []
    for path, render in formats:
        try:
            if path is not None:
                with open_output(path, sources) as file:
                    file.write(render(report).encode(errors="backslashreplace"))
        except SeqtrainError as error:
            failures.append(error)
    for failure in failures if report.status else failures[1:]:
        logger.error("%s", failure)
    if failures and not report.status:
        raise failures[0]


def _as_text(report: Report) -> str:
    tables = map(_text_table, [report.table, *report.more_tables])
    return printable("\n\n".join([*tables, "\n".join(report.notes)]).rstrip())


def _text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _as_json(report: Report) -> str:
    head = {"format": _FORMAT, "command": report.command, "status": report.status}
    cases = [vars(case) for case in report.cases]
    body = {"passed": report.status == 0, "summary": report.summary, "cases": cases}
    return json.dumps(strict(head | body | report.details), indent=2, allow_nan=False) + "\n"


def _as_junit(report: Report) -> str:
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
    ElementTree.SubElement(suite, "system-out").text = _as_text(report)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _as_markdown(report: Report) -> str:
    verdict = "passed" if report.status == 0 else f"failed (exit status {report.status})"
    tables = map(_markdown_table, [report.table, *report.more_tables])
    notes = [f"- {escape_markdown(note)}" for note in report.notes]
    title = f"### seqtrain {report.command}: {verdict}"
    parts = [title, escape_markdown(report.summary), *tables, "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_table(table: Table) -> str:
    rows = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in table]
    rows.insert(1, "|" + " --- |" * len(table[0]))
    return "\n".join(rows)


def escape_markdown(text: str) -> str:
    """Escape the text so that Markdown shows it literally, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&~#@$!])", r"\\\1", " ".join(printable(text).split()))


def printable(text: str) -> str:
    """Replace the control characters and surrogates that XML cannot represent."""
    return re.sub("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


class TrainReporter(Reporter):
    """Keeps the latest entries, and writes the report when the result comes."""

    def __init__(self, options: ReportOptions) -> None:
        check_destinations(options)
        self._options = options
        self._run: RunEntry | None = None
        self._epoch: EpochEntry | None = None
        self._valid: dict[str, ValidEntry] = {}

    def report(self, entry: Entry) -> None:
        if isinstance(entry, RunEntry):
            self._run = entry
        elif isinstance(entry, EpochEntry):
            self._epoch = entry
        elif isinstance(entry, ValidEntry):
            self._valid[entry.subset] = entry
        elif isinstance(entry, ResultEntry):
            _write_reports(self._report(entry).redacted(), self._options)

    def _report(self, result: ResultEntry) -> Report:
        seconds = self._epoch.metrics.wall if self._epoch else 0.0
        if result.status in (0, GateError.exit_status):
            cases = [Case("training", "passed", f"ended at update {result.num_updates}", seconds)]
        else:
            cases = [Case("training", "error", result.error or f"status {result.status}", seconds)]
        for verdict in result.verdicts:
            outcome: Outcome = "passed" if verdict.passed else "failed"
            cases.append(Case(verdict.flag, outcome, verdict.explanation))
        if result.status and all(case.outcome == "passed" for case in cases):
            cases.append(Case("gates", "failed", result.error or "a gate failed"))
        failed = [case for case in cases if case.outcome != "passed"]
        rows = [(case.name, case.outcome, case.message) for case in cases]
        return Report(
            command="train",
            status=result.status,
            summary=f"{len(cases) - len(failed)} of {len(cases)} checks passed.",
            cases=cases,
            table=[("check", "verdict", "detail"), *rows],
            notes=self._notes(),
            details=self._details(result),
        )

    def _notes(self) -> list[str]:
        notes = []
        if run := self._run:
            notes.append(f"Ran on {run.backend} in {run.precision}, world size {run.world_size}.")
        if self._epoch:
            last = self._epoch.metrics
            notes.append(
                f"Epoch {last.epoch}: loss {last.loss:.3f}, {last.wps:.0f} tokens a second."
            )
        for valid in self._valid.values():
            scores = "".join(f", {title_of(name)} {x:.2f}" for name, x in valid.scores.items())
            notes.append(f"Subset {valid.subset}: loss {valid.loss:.3f}{scores}.")
        return notes

    def _details(self, result: ResultEntry) -> dict[str, Any]:
        return {
            "num_updates": result.num_updates,
            "gates": [vars(verdict) for verdict in result.verdicts],
            "run": self._run and line_of(self._run),
            "epoch": self._epoch and line_of(self._epoch),
            "valid": [line_of(valid) for valid in self._valid.values()],
        }
