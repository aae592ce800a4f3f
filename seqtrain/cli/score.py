"""`seqtrain score`."""

import sys
from collections.abc import Sequence

from seqtrain.config.parser import parse
from seqtrain.config.score import ScoreSettings as Settings
from seqtrain.reporting.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "score")
    from seqtrain.search.output import lines_to
    from seqtrain.search.scoring import score_files

    with logging_to(sys.stderr), lines_to("-") as write:
        write(score_files(settings))
