"""`seqtrain generate`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.decode import GenerateSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "generate")
    with importing_torch():
        from seqtrain.decode.generate import generate

    with logging_to(sys.stdout, settings.log_file):
        generate(settings)
