"""What it means for a run when an option changes, and the one comparison of two jobs' settings."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple

from seqtrain.config.conditions import flag_of


class Effect(Flag):
    """Each option of `train` declares its effects. A change with none is only logged."""

    NONE = 0
    ARCHITECTURE = auto()
    """The same weights would compute something else, so the run cannot resume."""
    ADAPTERS = auto()
    """The LoRA adapters and their optimiser state no longer fit."""
    LEARNING = auto()
    """The run learns something else, so its earlier metrics say nothing about this job."""
    DEVICE_FIT = auto()
    """Batch sizes and precision. They shape a run, but other devices may need other values."""
    BATCH_ORDER = auto()
    """The stored position in the epoch counts other batches, so the epoch starts over."""
    LENGTH = auto()
    """The run ends elsewhere, which also moves a learning rate that decays towards the end."""
    VALIDATION = auto()
    """Validation measures something else, so its stored scores no longer count."""
    RANKING = auto()
    """Another metric picks the best checkpoint, which has to be measured again."""
    PREPARATION = auto()
    """The text of --trainpref has to be prepared again."""
    IDENTITY = auto()
    """A command with --restore-file or --reset-* is a new stage, and not the same job requeued."""


class Change(NamedTuple):
    name: str
    before: Any
    now: Any
    effect: Effect

    def __str__(self) -> str:
        return f"{flag_of(self.name)} {as_word(self.before)} -> {as_word(self.now)}"


@dataclass(frozen=True)
class Changes:
    """The options in which a job differs from a stored run. `Options.diff` finds them."""

    changes: tuple[Change, ...] = ()

    def affecting(self, effects: Effect) -> "Changes":
        return Changes(tuple(change for change in self if change.effect & effects))

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)

    def __contains__(self, name: str) -> bool:
        return any(change.name == name for change in self)

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        return ", ".join(map(str, self))


def as_word(value: Any) -> str:
    """Spell a value as it would follow its flag."""
    if isinstance(value, dict):
        return shlex.quote(json.dumps(value, separators=(",", ":")))
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
