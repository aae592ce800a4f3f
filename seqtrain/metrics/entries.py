"""The entries that training hands to its reporters. Losses are in bits, over all workers."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seqtrain.config.conditions import flag_of
from seqtrain.config.metrics import VALIDATION_METRICS

BUILT_IN_KEYS = re.compile(
    "|".join(map(re.escape, VALIDATION_METRICS))
    + "|epoch|update|wps|ups|wpb|bsz|num_updates|lr|gnorm|clip|loss_scale|skipped|compiles"
    "|train_wall|wall|best_.*"
)
"""Matches the keys that seqtrain itself puts into a log line."""


def logged_name(name: str) -> str:
    """Return the log's key for a criterion's sum, with a prefix if the name is taken."""
    is_taken = BUILT_IN_KEYS.fullmatch(name) or name.startswith("extra_")
    return f"extra_{name}" if is_taken else name


def perplexity(nll_loss: float) -> float:
    return math.inf if nll_loss >= 1024 else 2.0**nll_loss


def loss_metrics(loss: float, nll_loss: float, extra: dict[str, float] | None) -> dict[str, float]:
    """Return a criterion's metrics under their keys in the log."""
    means = {logged_name(name): mean for name, mean in (extra or {}).items()}
    return {"loss": loss, "nll_loss": nll_loss, "ppl": perplexity(nll_loss), **means}


@dataclass(frozen=True, kw_only=True)
class RunEntry:
    """A run has started or resumed."""

    settings: dict[str, Any]
    versions: dict[str, str]
    backend: str
    world_size: int
    data_fingerprint: str
    num_updates: int
    """The number of updates made before this start."""
    planned_updates: int | None = None
    """The update at which the run ends at the latest, if that is known."""
    precision: str
    run_id: str = ""
    """The id is the same at every start of one job, so that a tracker can resume."""
    fast_forms: dict[str, bool] | None = None
    """On a GPU, whether each fused kernel passed its start-up check and is therefore used."""


@dataclass(frozen=True, kw_only=True)
class TrainMetrics:
    """Sums and means over one or more updates."""

    epoch: int
    num_updates: int
    """The number of the last of these updates."""
    updates: int
    loss: float
    nll_loss: float
    gnorm: float
    lr: float
    """The learning rate of the next update, as fairseq logs it."""
    ntokens: int
    nsentences: int
    seconds: float
    """Time spent training, without validation and saving."""
    wall: float
    fill: float
    """The number of real target tokens, as a share of the padded tokens."""
    clip: float | None = None
    """The percentage of updates whose gradient was clipped, or None without --clip-norm."""
    loss_scale: float | None = None
    skipped: int | None = None
    """The number of overflows in the run so far, or None without a loss scale."""
    compiles: int | None = None
    flops: float | None = None
    """The model's floating-point operations per second."""
    norm_ratios: dict[str, float] | None = None
    extra: dict[str, float] | None = None
    """The criterion's further sums, each as its mean over the target tokens."""

    @property
    def wps(self) -> float:
        return self.ntokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class UpdateEntry:
    """One update, which is a `train` line of the metrics file. Several arrive at each flush."""

    metrics: TrainMetrics


@dataclass(frozen=True)
class IntervalEntry:
    """The updates since the last log line, which fairseq tags `train_inner`."""

    metrics: TrainMetrics
    step_in_epoch: int
    steps_in_epoch: int


@dataclass(frozen=True)
class EpochEntry:
    """An epoch has ended, or the run has stopped in the middle of one."""

    metrics: TrainMetrics
    complete: bool


@dataclass(frozen=True)
class StepEntry:
    """A step was sent to the device. It moves the progress bar, and needs nothing read back."""

    epoch: int
    step_in_epoch: int
    steps_in_epoch: int
    planned_end: int = 0
    """The update at which the run has decided to end, if its flags leave that open."""


@dataclass(frozen=True, kw_only=True)
class ValidEntry:
    """One validation, on one subset."""

    subset: str
    epoch: int
    num_updates: int
    loss: float
    nll_loss: float
    ntokens: int
    nsentences: int
    batches: int
    seconds: float
    scores: dict[str, float] = field(default_factory=dict)
    """The scores of the translations, such as bleu and chrf."""
    extra: dict[str, float] | None = None
    """The criterion's further sums, as in TrainMetrics."""
    best: dict[str, float] = field(default_factory=dict)
    """On the first subset, this maps --best-checkpoint-metric to its best value so far."""

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that can choose a checkpoint or gate a run, by name."""
        return loss_metrics(self.loss, self.nll_loss, self.extra) | self.scores


@dataclass(frozen=True)
class SaveEntry:
    """A checkpoint is about to be written. The metrics file must be durable first."""


@dataclass(frozen=True)
class Verdict:
    """Whether one gate passed."""

    gate: str
    """The option's name. If the option takes several metrics, a space and the metric follow."""
    target: float | str
    value: float | None
    """None when the run did not measure it."""
    passed: bool
    explanation: str

    @property
    def flag(self) -> str:
        option, space, metric = self.gate.partition(" ")
        return flag_of(option) + space + metric


class Sample(NamedTuple):
    source: str
    translation: str
    reference: str


@dataclass(frozen=True, kw_only=True)
class FinalScores:
    """How well the run's result translates one subset in one direction."""

    subset: str
    source_lang: str
    target_lang: str
    pairs: int
    beam: int
    scores: dict[str, float]
    signatures: dict[str, str]
    copy_scores: dict[str, float]
    """The scores of the unchanged source, which any useful model beats."""
    samples: list[Sample]

    def as_stored(self) -> dict[str, Any]:
        """Leave out the samples, because a checkpoint or a report may be shared."""
        return {name: value for name, value in vars(self).items() if name != "samples"}


@dataclass(frozen=True)
class ResultEntry:
    """The end of a run."""

    status: int
    """The exit status."""
    num_updates: int
    verdicts: list[Verdict] = field(default_factory=list)
    error: str | None = None
    scores: list[FinalScores] = field(default_factory=list)


Entry = (
    RunEntry
    | UpdateEntry
    | IntervalEntry
    | EpochEntry
    | StepEntry
    | ValidEntry
    | SaveEntry
    | ResultEntry
)


class Reporter:
    """An output for metrics. A subclass overrides the methods that it needs."""

    def report(self, entry: Entry) -> None:
        """A reporter ignores the entries that it has no use for."""

    def flush(self) -> None:
        """Make the entries durable. This runs after each group of updates and before a save."""

    def close(self) -> None:
        pass
