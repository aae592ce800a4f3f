"""`seqtrain translate`."""

import sys
from collections.abc import Sequence

from seqtrain.cli.startup import importing_torch
from seqtrain.config.decode import TranslateSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.metrics.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "translate")
    with importing_torch():
        from seqtrain.decode.translate import translate_text

    with logging_to(sys.stderr, settings.log_file):
        translate_text(settings)
