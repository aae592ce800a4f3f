"""`seqtrain validate`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.parser import parse
from seqtrain.config.train import ValidateSettings as Settings
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "validate")
    with importing_torch():
        from seqtrain.train.validate import validate

    with logging_to(sys.stdout, settings.log_file):
        validate(settings)
