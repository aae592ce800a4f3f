"""Turns the sums on the device into the logged metrics: their layout, a buffer, and meters."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch
from seqtrain.metrics.entries import (
    EpochEntry,
    IntervalEntry,
    Reporter,
    TrainMetrics,
    UpdateEntry,
)
from seqtrain.model.transformer import Transformer
from seqtrain.optim.clipping import GradientStats
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision
from seqtrain.train.criterions import Criterion
from seqtrain.train.loader import TrainBatches
from seqtrain.train.state import TrainState

_MOST_UNREAD_STEPS = 1024


class Sums(NamedTuple):
    """Totals over some batches. Losses are in nats."""

    tokens: int
    sentences: int
    padded_target_tokens: int
    source_tokens: int
    loss: float
    nll: float
    extra: dict[str, float]
    """The criterion's other sums."""


class SumLayout:
    """Lays out the counts and the criterion's sums as one vector, for a single all-reduce."""

    TOKENS, SENTENCES, COUNTS = 0, 1, 4

    def __init__(self, criterion: Criterion) -> None:
        self._names, self._sentence_avg = criterion.sums, criterion.options.sentence_avg

    def __len__(self) -> int:
        return self.COUNTS + len(self._names)

    def stack(self, batch: Batch, sums: Mapping[str, Tensor]) -> Tensor:
        target, real = batch.target, batch.target.segments > 0
        firsts, padded = real & (target.positions == 0), target.segments >= 0
        counts = (mask.float().sum() for mask in (real, firsts, padded, batch.source.segments > 0))
        return torch.stack([*counts, *(sums[name].detach().float() for name in self._names)])

    def sample_size(self, vector: Tensor) -> Tensor:
        """Return the number that the gradient is divided by."""
        return vector[self.SENTENCES if self._sentence_avg else self.TOKENS].clamp(min=1)

    def read(self, numbers: Sequence[float]) -> Sums:
        tokens, sentences, padded, source_tokens = map(round, numbers[: self.COUNTS])
        named = dict(zip(self._names, numbers[self.COUNTS :], strict=True))
        loss, nll = named.pop("loss"), named.pop("nll_loss")
        return Sums(tokens, sentences, padded, source_tokens, loss, nll, named)


def bits(nats: float, count: float) -> float:
    return nats / count / math.log(2) if count else math.nan


def means(extra: Mapping[str, float], tokens: int) -> dict[str, float] | None:
    """Divide each sum by the tokens, or by its NAME_count if the criterion has one."""
    return {
        name: extra[name] / max(extra.get(f"{name}_count", tokens), 1) for name in averaged(extra)
    } or None


def averaged(sums: Collection[str]) -> list[str]:
    """Return the names of a criterion's extra sums, without the NAME_count ones."""
    counts = {f"{name}_count" for name in sums}
    return [name for name in sums if name not in counts and name not in Criterion.sums]


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    """One step's metrics, after the host has read them."""

    sums: Sums
    gnorm: float
    was_clipped: bool
    loss_scale: float
    """The loss scale for the next step."""
    first_nonfinite: str | None
    """The first parameter, in the order of the backward pass, whose gradient is not finite."""
    norm_ratios: dict[str, float] | None
    epoch: int
    share_of_epoch: float
    seconds: float
    wall: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gnorm)


class _Unread(NamedTuple):
    packed: Tensor
    epoch: int
    share_of_epoch: float
    seconds: float
    wall: float


class MetricsBuffer:
    """Keeps each step's metrics on the device until the host needs them, and times the steps."""

    def __init__(
        self, cfg: TrainConfig, layout: SumLayout, params: Parameters, clipped: Collection[str]
    ) -> None:
        """`clipped` names the parameters whose norm ratios are logged."""
        self._layout, self._clipped = layout, clipped
        self._names = [parameter.name for parameter in params.trained]
        self._unread: list[_Unread] = []
        self._clock = time.monotonic()
        self.capacity = min(cfg.log.updates_between_logs, _MOST_UNREAD_STEPS)
        if cfg.probe.probe_layers is not None:
            self.capacity = 1  # Only an exact count shows which step makes the probed update.

    @property
    def is_full(self) -> bool:
        return len(self._unread) >= self.capacity

    def restart_clock(self) -> None:
        """Exclude the time since the last step, such as a validation, from the training time."""
        self._clock = time.monotonic()

    def pack(self, sums: Tensor, stats: GradientStats, loss_scale: Tensor | float) -> Tensor:
        indices = torch.arange(len(stats.norms), dtype=torch.float32, device=sums.device)
        nonfinite = torch.where(stats.norms.isfinite(), -1.0, indices).max()
        scale = torch.ones_like(stats.norm) * loss_scale
        scalars = torch.stack([stats.norm, stats.clip_factor, scale, nonfinite])
        return torch.cat(
            [sums, scalars, *([] if stats.norm_ratios is None else [stats.norm_ratios])]
        )

    def add(self, packed: Tensor, batches: TrainBatches, wall: float) -> None:
        self._unread.append(_Unread(packed, batches.epoch, batches.share_after, self._lap(), wall))

    def flush(self) -> list[StepMetrics]:
        """Read the buffered steps from the device. The waiting time is divided among them."""
        unread, self._unread = self._unread, []
        rows = [step.packed.cpu().tolist() for step in unread]
        waited = self._lap() / max(len(unread), 1)
        return [self._unpack(row, step, waited) for row, step in zip(rows, unread, strict=True)]

    def _unpack(self, row: list[float], step: _Unread, waited: float) -> StepMetrics:
        gnorm, clip_factor, loss_scale, nonfinite, *ratios = row[len(self._layout) :]
        named = zip(self._names, ratios, strict=False)
        return StepMetrics(
            sums=self._layout.read(row[: len(self._layout)]),
            gnorm=gnorm,
            was_clipped=clip_factor < 1,
            loss_scale=loss_scale,
            first_nonfinite=self._names[round(nonfinite)] if nonfinite >= 0 else None,
            norm_ratios={name: r for name, r in named if name in self._clipped} if ratios else None,
            epoch=step.epoch,
            share_of_epoch=step.share_of_epoch,
            seconds=step.seconds + waited,
            wall=step.wall,
        )

    def _lap(self) -> float:
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before


@dataclass
class Meter:
    """Running sums over some updates. Checkpoints store them under these names."""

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
    extra: dict[str, float] = field(default_factory=dict)

    def add(self, step: StepMetrics, operations: float) -> None:
        self.updates += 1
        self.loss += step.sums.loss
        self.nll += step.sums.nll
        self.tokens += step.sums.tokens
        self.sentences += step.sums.sentences
        self.target_slots += step.sums.padded_target_tokens
        self.gnorm += step.gnorm
        self.clipped += step.was_clipped
        self.seconds += step.seconds
        self.operations += operations
        for name, total in step.sums.extra.items():
            self.extra[name] = self.extra.get(name, 0.0) + total

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != {}}


class TrainMeters:
    """Builds the log entries for an update, a log interval and an epoch."""

    def __init__(
        self,
        cfg: TrainConfig,
        state: TrainState,
        backend: Backend,
        model: Transformer,
        precision: Precision,
    ) -> None:
        self._cfg, self._state, self._backend = cfg, state, backend
        self._flops_per_token, self._scales_loss = model.flops_per_token(), precision.scales_loss
        self._latest: dict[str, Any] = {}
        """The metrics that are not sums, as of the last update."""
        self.interval, self.epoch = Meter(), Meter()

    def report_update(self, reporter: Reporter, step: StepMetrics, lr: float) -> None:
        self._latest = {
            "epoch": step.epoch,
            "num_updates": self._state.num_updates,
            "lr": lr,
            "loss_scale": step.loss_scale if self._scales_loss else None,
            "skipped": self._state.skipped if self._scales_loss else None,
            "norm_ratios": step.norm_ratios,
        }
        per_source, per_target = self._flops_per_token
        single = Meter()
        for meter in (single, self.interval, self.epoch):
            meter.add(step, per_source * step.sums.source_tokens + per_target * step.sums.tokens)
        reporter.report(UpdateEntry(self._metrics(single, step.wall)))

    def report_interval(self, reporter: Reporter, batches: TrainBatches) -> None:
        if self.interval.updates:
            metrics = self._metrics(self.interval, self._state.wall())
            reporter.report(IntervalEntry(metrics, batches.step, batches.steps_in_epoch))
            self.interval = Meter()

    def report_epoch(self, reporter: Reporter, *, is_complete: bool) -> None:
        if self.epoch.updates and self._latest:
            reporter.report(EpochEntry(self._metrics(self.epoch, self._state.wall()), is_complete))
        if is_complete:
            self.epoch = Meter()

    def state_dict(self) -> dict[str, Any]:
        return {"interval": self.interval.state_dict(), "epoch": self.epoch.state_dict()}

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        self.interval = Meter(**stored.get("interval", {}))
        self.epoch = Meter(**stored.get("epoch", {}))

    def _metrics(self, meter: Meter, wall: float) -> TrainMetrics:
        samples = meter.sentences if self._cfg.criterion.sentence_avg else meter.tokens
        return TrainMetrics(
            updates=meter.updates,
            loss=bits(meter.loss, samples),
            nll_loss=bits(meter.nll, meter.tokens),
            extra=means(meter.extra, meter.tokens),
            gnorm=meter.gnorm / meter.updates,
            ntokens=meter.tokens,
            nsentences=meter.sentences,
            seconds=meter.seconds,
            wall=wall,
            fill=meter.tokens / meter.target_slots,
            clip=100 * meter.clipped / meter.updates if self._cfg.optim.clip_norm else None,
            compiles=self._backend.compilations(),
            flops=meter.operations / meter.seconds if meter.seconds else None,
            **self._latest,
        )
