"""`seqtrain compare A B`."""

from collections.abc import Sequence

from seqtrain.config.parity import CompareSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.parity.compare import compare


def main(argv: Sequence[str]) -> None:
    compare(parse(Settings, argv, "compare"))
