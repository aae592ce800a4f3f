"""The commands. Each reads its flags before it imports anything slow, and makes one call down."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from seqtrain.config.checkpoint import AverageSettings, ExportSettings
from seqtrain.config.decode import GenerateSettings, InteractiveSettings, TranslateSettings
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
from seqtrain.config.train import DemoSettings, TrainSettings, ValidateSettings
from seqtrain.imports import importing
from seqtrain.metrics.log import logging_to, muted

Run = Callable[[Sequence[str]], None]


class Command(NamedTuple):
    summary: str
    settings: type[Options]
    run: Run


COMMANDS: dict[str, Command] = {}


def command(name: str, settings: type[Options], summary: str) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        COMMANDS[name] = Command(summary, settings, run)
        return run

    return register


@command("demo", DemoSettings, "run the whole workflow on a built-in synthetic corpus")
def _demo(argv: Sequence[str]) -> None:
    from seqtrain.cli.demo import demo

    demo(parse(DemoSettings, argv, "demo"))


@command("selftest", SelftestSettings, "check and time this machine's device")
def _selftest(argv: Sequence[str]) -> None:
    settings = parse(SelftestSettings, argv, "selftest")
    with importing("torch"):
        from seqtrain.decode.output import lines_to
        from seqtrain.parity.selftest import selftest

    with logging_to(sys.stderr), muted(), lines_to("-") as write:
        selftest(settings, lambda line: write([line]))


@command("preprocess", PreprocessSettings, "turn parallel text into a data directory")
def _preprocess(argv: Sequence[str]) -> None:
    settings = parse(PreprocessSettings, argv, "preprocess")
    from seqtrain.preprocess.prepare import preprocess

    with logging_to(sys.stdout):
        preprocess(settings)


@command("train", TrainSettings, "train a model")
def _train(argv: Sequence[str]) -> None:
    from seqtrain.cli.train import main

    main(argv)


@command("validate", ValidateSettings, "measure a checkpoint's loss on a subset")
def _validate(argv: Sequence[str]) -> None:
    settings = parse(ValidateSettings, argv, "validate")
    with importing("torch"):
        from seqtrain.train.validation import validate

    with logging_to(sys.stdout, settings.log_file):
        validate(settings)


@command("generate", GenerateSettings, "decode a subset and score it")
def _generate(argv: Sequence[str]) -> None:
    settings = parse(GenerateSettings, argv, "generate")
    with importing("torch"):
        from seqtrain.decode.generate import generate

    with logging_to(sys.stdout, settings.log_file):
        generate(settings)


@command("interactive", InteractiveSettings, "decode standard input, in fairseq's format")
def _interactive(argv: Sequence[str]) -> None:
    settings = parse(InteractiveSettings, argv, "interactive")
    with importing("torch"):
        from seqtrain.decode.generate import interact

    with logging_to(sys.stderr, settings.log_file):
        interact(settings)


@command("translate", TranslateSettings, "plain text in, plain text out, line for line")
def _translate(argv: Sequence[str]) -> None:
    settings = parse(TranslateSettings, argv, "translate")
    with importing("torch"):
        from seqtrain.decode.translate import translate_text

    with logging_to(sys.stderr, settings.log_file):
        translate_text(settings)


@command("score", ScoreSettings, "BLEU, chrF and TER of a translation")
def _score(argv: Sequence[str]) -> None:
    settings = parse(ScoreSettings, argv, "score")
    from seqtrain.decode.output import lines_to
    from seqtrain.decode.score import score_files

    with logging_to(sys.stderr), lines_to("-") as write:
        write(score_files(settings))


@command("average", AverageSettings, "average checkpoints")
def _average(argv: Sequence[str]) -> None:
    settings = parse(AverageSettings, argv, "average")
    with importing("torch"):
        from seqtrain.checkpoint.average import average

    with logging_to(sys.stdout):
        average(settings)


@command("export", ExportSettings, "hand a model to another runtime")
def _export(argv: Sequence[str]) -> None:
    settings = parse(ExportSettings, argv, "export")
    with importing("torch"):
        from seqtrain.checkpoint.export import export

    with logging_to(sys.stdout):
        export(settings)


@command("compare", CompareSettings, "compare two runs, or two checkpoints")
def _compare(argv: Sequence[str]) -> None:
    settings = parse(CompareSettings, argv, "compare")
    from seqtrain.parity.compare import compare

    compare(settings)


@command("check", CheckSettings, "run one job under several set-ups and compare them")
def _check(argv: Sequence[str]) -> None:
    own, training = split_flags(argv)
    settings = parse(CheckSettings, own, "check")
    from seqtrain.parity.check import check

    check(settings, training)


@command("plot", PlotSettings, "draw the curves of runs")
def _plot(argv: Sequence[str]) -> None:
    settings = parse(PlotSettings, argv, "plot")
    from seqtrain.parity.plot import plot

    plot(settings)


@command("pod", PodSettings, "run a command on every host of a TPU pod; its status, logs and stop")
def _pod(argv: Sequence[str]) -> None:
    settings = parse_pod_settings(argv)
    from seqtrain.pod.run import run_pod

    run_pod(settings)
