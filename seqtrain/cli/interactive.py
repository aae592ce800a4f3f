"""`seqtrain interactive`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.decode import InteractiveSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "interactive")
    with importing_torch():
        from seqtrain.decode.generate import interact

    with logging_to(sys.stderr, settings.log_file):
        interact(settings)
