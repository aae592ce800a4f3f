"""Prints metrics as fairseq does, with its names, rounding, log lines and progress bar."""

import json
import logging
import sys

from tqdm import tqdm

from seqtrain.config.metrics import BasicLogOptions, as_logged
from seqtrain.metrics.entries import (
    Entry,
    EpochEntry,
    IntervalEntry,
    Reporter,
    StepEntry,
    TrainMetrics,
    ValidEntry,
    loss_metrics,
)
from seqtrain.metrics.log import is_brief

logger = logging.getLogger(__name__)

Stats = dict[str, float]
Summary = IntervalEntry | EpochEntry | ValidEntry
"""Each of these entries becomes a log line."""

_LOSS_KEYS = ("loss", "nll_loss", "ppl", "gnorm")
"""--suppress_loss_report leaves these out."""
_BAR_KEYS = ("loss", "wps", "lr", "gnorm", "loss_scale", "compiles", "num_updates")


class Console(Reporter):
    """Prints in the format that --log-format names."""

    def __init__(self, options: BasicLogOptions, *, suppress_loss: bool = False) -> None:
        self._format = options.log_format or "tqdm"
        has_no_bar = options.no_progress_bar or not sys.stderr.isatty() or is_brief()
        if self._format == "tqdm" and has_no_bar:
            self._format = "simple"
        # The bar is erased at the epoch's end, so a file or a pipe still gets the lines.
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
        tag, stats = tagged_stats(entry)
        if isinstance(entry, IntervalEntry) and self._suppress_loss:
            stats = {key: value for key, value in stats.items() if key not in _LOSS_KEYS}
        if isinstance(entry, EpochEntry):
            self.close()
        if isinstance(entry, IntervalEntry) and self._bar is not None:
            postfix = {key: _format_number(stats[key]) for key in _BAR_KEYS if key in stats}
            self._bar.set_postfix(postfix)
            if self._bar_replaces_lines:
                return
        line = _json_line if self._format == "json" else _simple_line
        logger.info("%s", line(entry, tag, stats), extra={"tag": tag})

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
        metrics = ", ".join(f"{key}={_format_number(value)}" for key, value in stats.items())
        return f"epoch {entry.metrics.epoch:03d}:  {place} {metrics}"
    if isinstance(entry, ValidEntry):
        start = f"epoch {entry.epoch:03d} | valid on '{tag}' subset"
    else:
        start = f"epoch {entry.metrics.epoch:03d}"
    return " | ".join([start, *(f"{key} {_format_number(value)}" for key, value in stats.items())])


def _json_line(entry: Summary, tag: str, stats: Stats) -> str:
    epoch = entry.epoch if isinstance(entry, ValidEntry) else entry.metrics.epoch
    start: dict[str, float] = {"epoch": epoch}
    prefix = f"{tag}_"
    if isinstance(entry, IntervalEntry):
        start["update"] = round(epoch - 1 + entry.step_in_epoch / entry.steps_in_epoch, 3)
        prefix = ""
    metrics = {prefix + key: _format_number(value) for key, value in stats.items()}
    return json.dumps(start | metrics)


def _format_number(value: float) -> str:
    """Use fairseq's %g, but keep every digit of a count, because scripts read it as an integer."""
    return str(value) if isinstance(value, int) else f"{value:g}"


def tagged_stats(entry: Summary) -> tuple[str, Stats]:
    """Return fairseq's tag for an entry, and its statistics. The trackers log these too."""
    if isinstance(entry, ValidEntry):
        return entry.subset, _valid_stats(entry)
    tag = "train_inner" if isinstance(entry, IntervalEntry) else "train"
    return tag, _train_stats(entry.metrics)


def _train_stats(metrics: TrainMetrics) -> Stats:
    return _without_none(
        **_rounded_for_log(loss_metrics(metrics.loss, metrics.nll_loss, metrics.extra)),
        wps=round(metrics.wps),
        ups=round(_ratio(metrics.updates, metrics.seconds), 2),
        wpb=round(_ratio(metrics.ntokens, metrics.updates), 1),
        bsz=round(_ratio(metrics.nsentences, metrics.updates), 1),
        num_updates=metrics.num_updates,
        lr=metrics.lr,
        gnorm=round(metrics.gnorm, 3),
        clip=_rounded(metrics.clip, 1),
        loss_scale=_rounded(metrics.loss_scale, 4),
        skipped=metrics.skipped or None,
        compiles=metrics.compiles,
        train_wall=round(metrics.seconds),
        wall=round(metrics.wall),
    )


def _valid_stats(entry: ValidEntry) -> Stats:
    best = {f"best_{name}": x for name, x in _rounded_for_log(entry.best).items()}
    return _without_none(
        **_rounded_for_log(entry.metrics),
        wps=round(_ratio(entry.ntokens, entry.seconds)),
        wpb=round(_ratio(entry.ntokens, entry.batches), 1),
        bsz=round(_ratio(entry.nsentences, entry.batches), 1),
        num_updates=entry.num_updates,
        **best,
    )


def _rounded_for_log(metrics: Stats) -> Stats:
    return {name: as_logged(name, value) for name, value in metrics.items()}


def _ratio(total: float, count: float) -> float:
    return total / count if count else 0.0


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _without_none(**stats: float | None) -> Stats:
    return {key: value for key, value in stats.items() if value is not None}
