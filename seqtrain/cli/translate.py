"""`seqtrain translate`."""

import sys
from collections.abc import Sequence

from seqtrain.config.decoding import TranslateSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.reporting.log import logging_to


def main(argv: Sequence[str]) -> None:
    settings = parse(Settings, argv, "translate")
    from seqtrain.search.translate import translate_text

    with logging_to(sys.stderr, settings.log_file):
        translate_text(settings)
