"""`seqtrain validate`."""

import sys
from collections.abc import Sequence

from seqtrain.config.parser import parse
from seqtrain.config.validate import ValidateSettings as Settings
from seqtrain.reporting.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "validate")
    from seqtrain.training.validate import validate

    with logging_to(sys.stdout, settings.log_file):
        validate(settings)
