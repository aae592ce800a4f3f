"""Entries as fairseq's named and rounded statistics, which log lines and trackers share."""

import math

from seqtrain.reporting.entries import EpochEntry, Figures, IntervalEntry, ValidEntry

Stats = dict[str, float]
Summary = IntervalEntry | EpochEntry | ValidEntry
"""The entries that make a log line."""
LOSS_KEYS = ("loss", "nll_loss", "ppl", "gnorm")


def tagged_stats(entry: Summary, suppress_loss: bool = False) -> tuple[str, Stats]:
    if isinstance(entry, IntervalEntry):
        hidden = LOSS_KEYS if suppress_loss else ()
        stats = _training(entry.figures)
        return "train_inner", {key: value for key, value in stats.items() if key not in hidden}
    if isinstance(entry, EpochEntry):
        return "train", _training(entry.figures)
    return entry.subset, _validation(entry)


def shown(value: float) -> str:
    """fairseq's %g, except that counts keep every digit: scripts test them as integers."""
    return str(value) if isinstance(value, int) else f"{value:g}"


def _training(figures: Figures) -> Stats:
    return _present(
        **_losses(figures.loss, figures.nll_loss),
        wps=round(figures.wps),
        ups=round(_ratio(figures.updates, figures.seconds), 2),
        wpb=round(_ratio(figures.ntokens, figures.updates), 1),
        bsz=round(_ratio(figures.nsentences, figures.updates), 1),
        num_updates=figures.num_updates,
        lr=figures.lr,
        gnorm=round(figures.gnorm, 3),
        clip=_rounded(figures.clip, 1),
        loss_scale=_rounded(figures.loss_scale, 4),
        skipped=figures.skipped or None,
        compiles=figures.compiles,
        train_wall=round(figures.seconds),
        wall=round(figures.wall),
    )


def _validation(entry: ValidEntry) -> Stats:
    best = {f"best_{name}": round(x, 2 if name == "bleu" else 3) for name, x in entry.best.items()}
    return _present(
        **_losses(entry.loss, entry.nll_loss),
        bleu=_rounded(entry.bleu, 2),
        wps=round(_ratio(entry.ntokens, entry.seconds)),
        wpb=round(_ratio(entry.ntokens, entry.batches), 1),
        bsz=round(_ratio(entry.nsentences, entry.batches), 1),
        num_updates=entry.num_updates,
        **best,
    )


def _losses(loss: float, nll_loss: float) -> Stats:
    ppl = math.inf if nll_loss >= 1024 else 2.0**nll_loss
    return {"loss": round(loss, 3), "nll_loss": round(nll_loss, 3), "ppl": round(ppl, 2)}


def _ratio(total: float, count: float) -> float:
    return total / count if count else 0.0


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _present(**stats: float | None) -> Stats:
    return {key: value for key, value in stats.items() if value is not None}
