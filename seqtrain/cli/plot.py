"""`seqtrain plot RUN... --output FILE`."""

from collections.abc import Sequence

from seqtrain.config.parity import PlotSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.parity.plot import plot


def main(argv: Sequence[str]) -> None:
    plot(parse(Settings, argv, "plot"))
