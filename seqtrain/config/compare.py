"""Options of `compare` and `plot`."""

from dataclasses import dataclass
from typing import Literal

from seqtrain.config.gates import ToleranceOptions
from seqtrain.config.logging import ReportOptions
from seqtrain.config.options import REQUIRED, Options, option
from seqtrain.errors import InputError

PICTURE_FORMATS = ("png", "svg", "html")


@dataclass(kw_only=True)
class CompareSettings(ToleranceOptions, ReportOptions):
    """Hold two runs, or two checkpoints, against each other; exit 3 if they differ."""

    a: str = option(
        REQUIRED, "a save directory, a record, a fairseq JSON log or a checkpoint", positional=True
    )
    b: str = option(REQUIRED, "the other", positional=True)
    first_update: int | None = option(None, "leave out the updates before this one", at_least=1)
    last_update: int | None = option(
        None, "leave out the updates after this one, which both runs must reach", at_least=1
    )
    weight_tolerance: float | None = option(
        None, "for checkpoints: how far a tensor may differ, as a share of its norm", at_least=0
    )

    def check(self) -> None:
        if self.last_update is not None and (self.first_update or 1) > self.last_update:
            raise InputError("--first-update comes after --last-update.")


@dataclass(kw_only=True)
class PlotSettings(Options):
    """Draw the curves of runs."""

    runs: list[str] = option(
        REQUIRED, "save directories, records or fairseq JSON logs", positional=True, metavar="RUN"
    )
    output: str = option(REQUIRED, "a .png, .svg or .html file", metavar="FILE", aliases=("-o",))
    metric: list[
        Literal["loss", "nll_loss", "lr", "gnorm", "wps", "difference", "bleu", "bleu-time"]
    ] = option([], "the panels; by default all that the runs have figures for, but nll_loss")
    labels: list[str] = option([], "a name for each run, in place of its path", metavar="NAME")

    @property
    def picture_format(self) -> str:
        return self.output.rpartition(".")[2].lower()

    def check(self) -> None:
        if self.picture_format not in PICTURE_FORMATS:
            raise InputError("--output must end in .png, .svg or .html.", path=self.output)
        if self.labels and len(self.labels) != len(self.runs):
            raise InputError(f"--labels has {len(self.labels)} names for {len(self.runs)} runs.")
