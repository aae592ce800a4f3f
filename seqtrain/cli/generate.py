"""`seqtrain generate`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.decoding import GenerateSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.reporting.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "generate")
    with importing_torch():
        from seqtrain.search.generate import generate

    with logging_to(sys.stdout, settings.log_file):
        generate(settings)
