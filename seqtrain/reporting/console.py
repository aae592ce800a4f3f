"""fairseq's `simple` and `json` lines, and the progress bar."""

import json
import logging
import sys

from tqdm import tqdm

from seqtrain.config.logging import BasicLogOptions
from seqtrain.reporting.entries import Entry, EpochEntry, IntervalEntry, StepEntry, ValidEntry
from seqtrain.reporting.stats import Stats, Summary, shown, tagged_stats

logger = logging.getLogger(__name__)

BAR_KEYS = ("loss", "wps", "lr", "gnorm", "loss_scale", "compiles", "num_updates")


class Console:
    def __init__(self, options: BasicLogOptions, suppress_loss: bool = False) -> None:
        self._format = options.log_format or "tqdm"
        if self._format == "tqdm" and (options.no_progress_bar or not sys.stderr.isatty()):
            self._format = "simple"
        # A bar leaves nothing behind, so a file or a pipe still gets the lines.
        self._bar_replaces_lines = sys.stdout.isatty() and not options.log_file
        self._suppress_loss = suppress_loss
        self._bar: tqdm | None = None

    def report(self, entry: Entry) -> None:
        if self._format == "none":
            return
        if isinstance(entry, StepEntry) and self._format == "tqdm":
            self._advance(entry)
        if not isinstance(entry, Summary):
            return
        tag, stats = tagged_stats(entry, self._suppress_loss)
        if isinstance(entry, EpochEntry):
            self.close()
        if isinstance(entry, IntervalEntry) and self._bar is not None:
            self._bar.set_postfix({key: shown(stats[key]) for key in BAR_KEYS if key in stats})
            if self._bar_replaces_lines:
                return
        line = _json_line if self._format == "json" else _simple_line
        logger.info("%s", line(entry, tag, stats), extra={"tag": tag})

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _advance(self, step: StepEntry) -> None:
        if self._bar is None:
            self._bar = tqdm(
                desc=f"epoch {step.epoch:03d}",
                total=step.steps_in_epoch,
                initial=max(step.step_in_epoch - 1, 0),
                leave=False,
                dynamic_ncols=True,
                file=sys.stderr,
            )
        self._bar.update(step.step_in_epoch - self._bar.n)


def _simple_line(entry: Summary, tag: str, stats: Stats) -> str:
    if isinstance(entry, IntervalEntry):
        place = f"{entry.step_in_epoch:5d} / {entry.steps_in_epoch}"
        figures = ", ".join(f"{key}={shown(value)}" for key, value in stats.items())
        return f"epoch {entry.figures.epoch:03d}:  {place} {figures}"
    if isinstance(entry, ValidEntry):
        start = f"epoch {entry.epoch:03d} | valid on '{tag}' subset"
    else:
        start = f"epoch {entry.figures.epoch:03d}"
    return " | ".join([start, *(f"{key} {shown(value)}" for key, value in stats.items())])


def _json_line(entry: Summary, tag: str, stats: Stats) -> str:
    epoch = entry.epoch if isinstance(entry, ValidEntry) else entry.figures.epoch
    start: dict[str, float] = {"epoch": epoch}
    prefix = f"{tag}_"
    if isinstance(entry, IntervalEntry):
        start["update"] = round(epoch - 1 + entry.step_in_epoch / entry.steps_in_epoch, 3)
        prefix = ""
    return json.dumps(start | {prefix + key: shown(value) for key, value in stats.items()})
