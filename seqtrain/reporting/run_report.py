"""The reports of `train`: how the run ended, and each gate."""

from typing import Any

from seqtrain.config.logging import ReportOptions
from seqtrain.config.options import flag_of
from seqtrain.errors import GateError
from seqtrain.reporting.entries import Entry, EpochEntry, ResultEntry, RunEntry, ValidEntry
from seqtrain.reporting.record import line_of
from seqtrain.reporting.reports import Case, Report, check_destinations, write_reports


class RunReport:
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
            write_reports(self._report(entry), self._options)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _report(self, result: ResultEntry) -> Report:
        seconds = self._epoch.figures.wall if self._epoch else 0.0
        if result.status in (0, GateError.exit_status):
            cases = [Case("training", "passed", f"ended at update {result.num_updates}", seconds)]
        else:
            cases = [Case("training", "error", result.error or f"status {result.status}", seconds)]
        cases += [
            Case(
                flag_of(verdict.gate), "passed" if verdict.passed else "failed", verdict.explanation
            )
            for verdict in result.verdicts
        ]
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
            last = self._epoch.figures
            notes.append(
                f"Epoch {last.epoch}: loss {last.loss:.3f}, {last.wps:.0f} tokens a second."
            )
        for valid in self._valid.values():
            bleu = "" if valid.bleu is None else f", BLEU {valid.bleu:.2f}"
            notes.append(f"Subset {valid.subset}: loss {valid.loss:.3f}{bleu}.")
        return notes

    def _details(self, result: ResultEntry) -> dict[str, Any]:
        return {
            "num_updates": result.num_updates,
            "gates": [vars(verdict) for verdict in result.verdicts],
            "run": self._run and line_of(self._run),
            "epoch": self._epoch and line_of(self._epoch),
            "valid": [line_of(valid) for valid in self._valid.values()],
        }
