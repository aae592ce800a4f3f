"""`seqtrain average`."""

import sys
from collections.abc import Sequence

from seqtrain.config.checkpoint import AverageSettings
from seqtrain.config.parser import parse
from seqtrain.metrics.log import logging_to

Settings = AverageSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "average")
    from seqtrain.checkpoint.average import average

    with logging_to(sys.stdout):
        average(settings)
