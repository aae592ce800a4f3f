"""What the parts of a training run share."""

import time
from dataclasses import dataclass, field

from seqtrain.backends.base import Backend
from seqtrain.checkpoint.contents import Progress
from seqtrain.config.train import TrainSettings
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.metrics.entries import Reporter
from seqtrain.metrics.gates import Gates
from seqtrain.optim.schedules import Schedule
from seqtrain.optim.updater import Updater
from seqtrain.optim.weights import Weights
from seqtrain.train.meters import Meters


@dataclass
class Run:
    settings: TrainSettings
    backend: Backend
    vocabulary: Vocabulary
    weights: Weights
    updater: Updater
    schedule: Schedule
    gates: Gates
    reporter: Reporter
    """Reaches the gates on every worker, and the log and record on the leader."""
    run_id: str
    progress: Progress = field(default_factory=Progress)
    meters: Meters = field(default_factory=Meters)
    started: float = field(default_factory=time.monotonic)

    @property
    def has_portable_randomness(self) -> bool:
        """False where a GPU's fused attention draws its own dropout."""
        portable = self.backend.ops.portable_attention_dropout
        return portable or not self.settings.attention_dropout

    def wall(self) -> float:
        """Seconds since the run began, over all of its starts."""
        return self.progress.training_seconds + time.monotonic() - self.started


@dataclass
class Moment:
    """What is due after a step. Hooks see it in turn, and validation adds its findings."""

    epoch: int
    step_in_epoch: int
    steps_in_epoch: int
    logs: bool = False
    validates: bool = False
    saves: bool = False
    is_precaution: bool = False
    """A signal or the clock asks for the save."""
    finish: str | None = None
    """Why training ends here, if it does."""
    signal: int = 0
    metric: float | None = None
    is_best: bool = False

    @property
    def ends_epoch(self) -> bool:
        return self.step_in_epoch == self.steps_in_epoch

    @property
    def stops(self) -> bool:
        return bool(self.finish or self.signal)
