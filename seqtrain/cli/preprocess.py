"""`seqtrain preprocess`."""

import sys
from collections.abc import Sequence

from seqtrain.config.parser import parse
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data.preprocess import preprocess
from seqtrain.reporting.log import logging_to

Settings = PreprocessSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "preprocess")
    with logging_to(sys.stdout):
        preprocess(settings)
