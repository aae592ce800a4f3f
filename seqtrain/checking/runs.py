"""One job under one set-up: its curve, and a closer look at one of its updates."""

from pathlib import Path
from typing import Protocol

from seqtrain.checking.fairseq_flags import fairseq_flags
from seqtrain.checking.job import Job
from seqtrain.checking.processes import CannotRun, Crashed, run_module
from seqtrain.config.check import Setup
from seqtrain.config.train import TrainSettings
from seqtrain.reporting import layers
from seqtrain.reporting.curves import Curve
from seqtrain.reporting.reading import read_curve
from seqtrain.reporting.record import FILE_NAME

LOG = "train.log"


class Run(Protocol):
    def curve(self) -> Curve:
        """Run the job, once."""

    def summaries(self, update: int) -> layers.Summaries:
        """Run it again up to this update, and look at its layers."""


class OwnRun:
    def __init__(self, job: Job, setup: Setup, folder: Path, midway: int) -> None:
        self.job, self.setup, self.folder = job, setup, folder
        self._midway = midway

    def curve(self) -> Curve:
        if not self.folder.exists():
            self._train(self.folder, stop=None)
        curve = read_curve(str(self.folder))
        curve.name = self.setup.name
        found = (curve.run.get("backend"), curve.run.get("world_size"))
        if found != (self.setup.device, self.setup.workers):
            raise CannotRun(f"this machine ran it as {found[0]}:{found[1]}")
        if self.setup.resume and not 0 < curve.run.get("num_updates", 0) < curve.end:
            raise Crashed(f"it did not go on from update {self._midway}")
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        folder = self.folder / f"update-{update}"
        if not folder.exists():
            self._train(folder, update, "--probe-layers", str(update))
        return layers.read_summaries(folder / layers.FILE_NAME)

    def export_start(self) -> Path:
        """The weights before the first update, as a checkpoint for fairseq."""
        folder = self.folder / "start"
        exported = folder / "fairseq.pt"
        if not folder.exists():
            self._start(folder, "--stop-at-update", "0")
            words = ["--path", str(folder / "checkpoint_last.pt"), "--output", str(exported)]
            run_module(self.setup, "seqtrain", ["export", "--format=fairseq", *words], folder / LOG)
        return exported

    def _train(self, folder: Path, stop: int | None, *words: str) -> None:
        if stop is not None:
            words += ("--stop-at-update", str(stop))
        if self.setup.resume and (stop is None or stop > self._midway):
            self._start(folder, "--stop-at-update", str(self._midway), "--no-epoch-checkpoints")
            self._start(folder, *words, "--no-epoch-checkpoints")
        else:
            self._start(folder, *words, "--no-save")

    def _start(self, folder: Path, *words: str) -> None:
        places = ["--save-dir", str(folder), "--metrics-file", str(folder / FILE_NAME)]
        command = ["train", *self.job.words_for(self.setup), *places, *words]
        run_module(self.setup, "seqtrain", command, folder / LOG)


class FairseqRun:
    def __init__(self, reference: OwnRun, setup: Setup, folder: Path) -> None:
        self._reference, self._setup, self._folder = reference, setup, folder

    def curve(self) -> Curve:
        run_module(self._setup, "fairseq_cli.train", self._flags(), self._folder / LOG)
        curve = read_curve(str(self._folder / LOG))
        curve.name = self._setup.name
        return curve

    def summaries(self, update: int) -> layers.Summaries:
        output = self._folder / f"update-{update}" / layers.FILE_NAME
        words = [str(update), str(output), *self._flags()]
        run_module(self._setup, "seqtrain.checking.fairseq_probe", words, output.parent / LOG)
        return layers.read_summaries(output)

    def _flags(self) -> list[str]:
        job, setup = self._reference.job, self._setup
        return [
            *fairseq_flags(TrainSettings.from_dict(self._reference.curve().settings)),
            *("--update-freq", job.update_freq(setup), "--distributed-world-size", "1"),
            *("--finetune-from-model", str(self._reference.export_start())),
            *("--save-dir", str(self._folder), "--no-save", "--num-workers", "0"),
            *("--log-format", "json", "--log-interval", "1"),
            *([] if self._reference.setup.device == "cuda" else ["--cpu"]),
            *([] if setup.precision in (None, "fp32") else [f"--{setup.precision}"]),
            *setup.flags,
        ]
