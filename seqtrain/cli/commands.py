"""The table of commands. Each imports its code only when it runs, so that --help stays fast."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from seqtrain.cli.overwrites import refuse_overwrites
from seqtrain.config.checkpoint import AverageSettings, ExportSettings
from seqtrain.config.decode import GenerateSettings, InteractiveSettings, TranslateSettings
from seqtrain.config.evaluate import EvaluateSettings
from seqtrain.config.options import Options
from seqtrain.config.parity import (
    CheckSettings,
    CompareSettings,
    PlotSettings,
    SelftestSettings,
    split_flags,
)
from seqtrain.config.parser import parse
from seqtrain.config.pod import PodSettings, parse_pod_settings
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.config.search import ScoreSettings
from seqtrain.config.sources import parse_train_settings
from seqtrain.config.train import DemoSettings, TrainSettings, ValidateSettings
from seqtrain.imports import importing
from seqtrain.metrics.log import logging_to, muted

Run = Callable[[Any], None]


class Command(NamedTuple):
    summary: str
    settings: type[Options]
    run: Run
    parses_own_flags: bool
    """If true, `run` gets the command line's words. Otherwise it gets the parsed settings."""


COMMANDS: dict[str, Command] = {}


def run_command(name: str, argv: Sequence[str]) -> None:
    command = COMMANDS[name]
    if command.parses_own_flags:
        command.run(argv)
        return
    settings = parse(command.settings, argv, name)
    refuse_overwrites(settings)
    command.run(settings)


def command(
    name: str, settings: type[Options], summary: str, *, parses_own_flags: bool = False
) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        COMMANDS[name] = Command(summary, settings, run, parses_own_flags)
        return run

    return register


@command("demo", DemoSettings, "run the whole workflow on a built-in synthetic corpus")
def _demo(settings: DemoSettings) -> None:
    from seqtrain.cli.demo import demo

    demo(settings, run_command)


@command("selftest", SelftestSettings, "check and time this machine's device")
def _selftest(settings: SelftestSettings) -> None:
    with importing("torch"):
        from seqtrain.decode.output import lines_to
        from seqtrain.parity.selftest import selftest

    with logging_to(sys.stderr), muted(), lines_to("-") as write:
        selftest(settings, lambda line: write([line]))


@command("preprocess", PreprocessSettings, "turn parallel text into a data directory")
def _preprocess(settings: PreprocessSettings) -> None:
    from seqtrain.preprocess.prepare import preprocess

    with logging_to(sys.stdout):
        preprocess(settings)


@command("train", TrainSettings, "train a model", parses_own_flags=True)
def _train(argv: Sequence[str]) -> None:
    from seqtrain.cli.train import main

    main(argv)


@command("validate", ValidateSettings, "measure a checkpoint's loss on a subset")
def _validate(settings: ValidateSettings) -> None:
    with importing("torch"):
        from seqtrain.train.validation import validate

    with logging_to(sys.stdout, settings.log_file):
        validate(settings)


@command("generate", GenerateSettings, "decode a subset and score it")
def _generate(settings: GenerateSettings) -> None:
    with importing("torch"):
        from seqtrain.decode.generate import generate

    with logging_to(sys.stdout, settings.log_file):
        generate(settings)


@command("interactive", InteractiveSettings, "decode standard input, in fairseq's format")
def _interactive(settings: InteractiveSettings) -> None:
    with importing("torch"):
        from seqtrain.decode.generate import interact

    with logging_to(sys.stderr, settings.log_file):
        interact(settings)


@command("translate", TranslateSettings, "translate plain text, line by line")
def _translate(settings: TranslateSettings) -> None:
    with importing("torch"):
        from seqtrain.decode.translate import translate_text

    with logging_to(sys.stderr, settings.log_file):
        translate_text(settings)


@command("evaluate", EvaluateSettings, "score and compare models, or find noisy training pairs")
def _evaluate(settings: EvaluateSettings) -> None:
    with importing("torch"):
        from seqtrain.evaluation.evaluate import evaluate

    with logging_to(sys.stderr, settings.log_file):
        evaluate(settings)


@command("score", ScoreSettings, "compute the BLEU, chrF or error rate of a translation")
def _score(settings: ScoreSettings) -> None:
    from seqtrain.decode.output import lines_to
    from seqtrain.decode.score import score_files

    with logging_to(sys.stderr), lines_to("-") as write:
        write(score_files(settings))


@command("average", AverageSettings, "average checkpoints")
def _average(settings: AverageSettings) -> None:
    with importing("torch"):
        from seqtrain.checkpoint.average import average

    with logging_to(sys.stdout):
        average(settings)


@command("export", ExportSettings, "convert a model for another runtime")
def _export(settings: ExportSettings) -> None:
    with importing("torch"):
        from seqtrain.checkpoint.export import export

    with logging_to(sys.stdout):
        export(settings)


@command("compare", CompareSettings, "compare two runs, or two checkpoints")
def _compare(settings: CompareSettings) -> None:
    from seqtrain.parity.compare import compare

    compare(settings)


@command("check", CheckSettings, "compare one job across several set-ups", parses_own_flags=True)
def _check(argv: Sequence[str]) -> None:
    check_args, train_args = split_flags(argv)
    settings = parse(CheckSettings, check_args, "check")
    refuse_overwrites(settings, parse_train_settings(train_args))
    from seqtrain.parity.check import check

    check(settings, train_args)


@command("plot", PlotSettings, "draw the curves of runs")
def _plot(settings: PlotSettings) -> None:
    from seqtrain.parity.plot import plot

    plot(settings)


@command("pod", PodSettings, "start, watch or stop a job on a TPU pod", parses_own_flags=True)
def _pod(argv: Sequence[str]) -> None:
    settings = parse_pod_settings(argv)
    from seqtrain.pod.run import run_pod

    run_pod(settings)
