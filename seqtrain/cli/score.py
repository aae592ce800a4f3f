"""`seqtrain score`."""

import sys
from collections.abc import Sequence

from seqtrain.config.parser import parse
from seqtrain.config.search import ScoreSettings as Settings
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "score")
    from seqtrain.decode.output import lines_to
    from seqtrain.decode.scoring import score_files

    with logging_to(sys.stderr), lines_to("-") as write:
        write(score_files(settings))
