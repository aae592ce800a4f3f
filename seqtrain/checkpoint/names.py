"""fairseq's names for checkpoints: which ones a save gets, and which ones it makes surplus."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from seqtrain.config.checkpoint import LAST, CheckpointOptions

BEST = "checkpoint_best.pt"
BY_EPOCH = r"checkpoint(\d+)\.pt"
BY_UPDATE = r"checkpoint_\d+_(\d+)\.pt"


@dataclass(frozen=True)
class SaveReason:
    """When a checkpoint was taken."""

    epoch: int
    num_updates: int
    end_of_epoch: bool
    metric: float | None = None
    """--best-checkpoint-metric, if these weights were validated."""
    is_best: bool = False
    is_precaution: bool = False
    """A signal or the clock asked for it, so that the job can resume."""


def by_score(metric: str = "") -> str:
    return rf"checkpoint\.best_{re.escape(metric) or '.+'}_(-?\d+\.\d{{3}})\d+\.pt"


def is_checkpoint(name: str) -> bool:
    """Whether training gives this name to its checkpoints."""
    patterns = (BY_EPOCH, BY_UPDATE, by_score())
    return name in (LAST, BEST) or any(re.fullmatch(pattern, name) for pattern in patterns)


def numbered(names: Iterable[str], pattern: str) -> list[tuple[float, str]]:
    """The names that match, each with the number in it, the largest first."""
    matches = (re.fullmatch(pattern, name) for name in names)
    return sorted(((float(match[1]), match[0]) for match in matches if match), reverse=True)


def names_due(options: CheckpointOptions, reason: SaveReason, present: list[str]) -> list[str]:
    """In the order of writing.

    checkpoint_last.pt comes last: a job that is killed before then does this save again, so no
    name is left out.
    """
    epoch, updates = reason.epoch, reason.num_updates
    due = []
    ends_interval = reason.end_of_epoch and epoch % options.save_interval == 0
    if ends_interval and not options.no_epoch_checkpoints:
        due.append(f"checkpoint{epoch}.pt")
    every = options.save_interval_updates
    lacks_a_name = reason.is_precaution and options.no_last_checkpoints and not due
    if lacks_a_name or (every and updates and updates % every == 0):
        due.append(f"checkpoint_{epoch}_{updates}.pt")
    if reason.is_best:
        due.append(BEST)
    if reason.metric is not None and options.keep_best_checkpoints > 0:
        # The update keeps equal scores apart, which fairseq's random digit does not always do.
        name = f"checkpoint.best_{options.best_checkpoint_metric}_{reason.metric:.3f}{updates}.pt"
        if name in _best_first(options, {*present, name})[: options.keep_best_checkpoints]:
            due.append(name)
    if not options.no_last_checkpoints:
        due.append(LAST)
    return due


def names_surplus(options: CheckpointOptions, reason: SaveReason, present: list[str]) -> list[str]:
    """What the --keep-* flags let go.

    Numbers beyond the occasion's are left over from before a reset or a step back. They do not
    count, or they would push out the checkpoint that was just written.
    """
    surplus = []
    if options.keep_last_epochs > 0:
        epochs = [name for e, name in numbered(present, BY_EPOCH) if e <= reason.epoch]
        surplus += epochs[options.keep_last_epochs :]
    if options.keep_interval_updates > 0:
        spared = options.keep_interval_updates_pattern
        updates = [
            name
            for update, name in numbered(present, BY_UPDATE)
            if update <= reason.num_updates and not (spared > 0 and update % spared == 0)
        ]
        surplus += updates[options.keep_interval_updates :]
    if options.keep_best_checkpoints > 0:
        surplus += _best_first(options, present)[options.keep_best_checkpoints :]
    return surplus


def _best_first(options: CheckpointOptions, names: Iterable[str]) -> list[str]:
    ranked = [name for _, name in numbered(names, by_score(options.best_checkpoint_metric))]
    return ranked if options.maximize_best_checkpoint_metric else ranked[::-1]
