"""`seqtrain preprocess`."""

import sys
from collections.abc import Sequence

from seqtrain.config.parser import parse
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.metrics.log import logging_to
from seqtrain.preprocess.prepare import preprocess

Settings = PreprocessSettings


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "preprocess")
    with logging_to(sys.stdout):
        preprocess(settings)
