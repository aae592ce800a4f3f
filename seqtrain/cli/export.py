"""`seqtrain export`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.convert import ExportSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "export")
    with importing_torch():
        from seqtrain.convert.export import export

    with logging_to(sys.stdout):
        export(settings)
