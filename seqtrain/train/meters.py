"""Running sums behind the figures of a log line or an epoch."""

import math
from dataclasses import dataclass, field
from typing import Any

from seqtrain.metrics.entries import TrainMetrics
from seqtrain.optim.updater import Outcome


@dataclass
class Meter:
    updates: int = 0
    loss: float = 0.0
    nll: float = 0.0
    tokens: int = 0
    sentences: int = 0
    target_slots: int = 0
    gnorm: float = 0.0
    clipped: int = 0
    seconds: float = 0.0
    operations: float = 0.0

    def add(self, outcome: Outcome, seconds: float, operations: float) -> None:
        self.updates += 1
        self.seconds += seconds
        self.operations += operations
        for name in ("loss", "nll", "tokens", "sentences", "target_slots", "gnorm", "clipped"):
            setattr(self, name, getattr(self, name) + getattr(outcome, name))

    def figures(self, sentence_avg: bool, clips: bool, **now: Any) -> TrainMetrics:
        """`now` holds the fields that are not sums: epoch, update, rate and so on."""
        return TrainMetrics(
            updates=self.updates,
            loss=bits(self.loss, self.sentences if sentence_avg else self.tokens),
            nll_loss=bits(self.nll, self.tokens),
            gnorm=self.gnorm / self.updates,
            ntokens=self.tokens,
            nsentences=self.sentences,
            seconds=self.seconds,
            fill=self.tokens / self.target_slots,
            clip=100 * self.clipped / self.updates if clips else None,
            flops=self.operations / self.seconds if self.seconds else None,
            **now,
        )


@dataclass
class Meters:
    interval: Meter = field(default_factory=Meter)
    epoch: Meter = field(default_factory=Meter)
    skipped: int = 0
    """Steps that overflowed, as far as the host has read."""

    def restore(self, state: dict[str, Any]) -> None:
        self.interval = Meter(**state.get("interval", {}))
        self.epoch = Meter(**state.get("epoch", {}))


def bits(nats: float, count: float) -> float:
    return nats / count / math.log(2) if count else math.nan
