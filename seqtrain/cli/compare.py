"""`seqtrain compare A B`."""

from collections.abc import Sequence

from seqtrain.checking.compare import compare
from seqtrain.config.compare import CompareSettings as Settings
from seqtrain.config.parser import parse


def main(argv: Sequence[str]) -> None:
    compare(parse(Settings, argv, "compare"))
