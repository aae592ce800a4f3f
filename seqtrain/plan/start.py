"""The four ways in which a job can start."""

from dataclasses import dataclass
from enum import Enum, auto

from seqtrain.model.checkpoint import Checkpoint


class StartKind(Enum):
    FRESH = auto()
    """A new model."""
    RESUME = auto()
    """The run that the save directory holds, with its metrics file."""
    RESTORE = auto()
    """The weights, optimiser and position of a run from another directory."""
    FINE_TUNE = auto()
    """A trained model, with a new optimiser and update count."""


@dataclass(frozen=True)
class Start:
    kind: StartKind
    url: str = ""
    checkpoint: Checkpoint | None = None
    """The checkpoint at `url`, without its tensors. None for a fresh start."""
    reset_lr_scheduler: bool = False
    reset_meters: bool = False
    reset_dataloader: bool = False
    displaces: str = ""
    """The folder that takes an earlier run's files, if this job would replace any."""

    @property
    def resumes(self) -> bool:
        return self.kind is StartKind.RESUME

    @property
    def fine_tunes(self) -> bool:
        return self.kind is StartKind.FINE_TUNE

    @property
    def continued_run(self) -> Checkpoint | None:
        """The checkpoint, if the job takes over its optimiser, and so its vocabulary and recipe."""
        return None if self.fine_tunes else self.checkpoint
