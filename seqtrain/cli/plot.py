"""`seqtrain plot RUN... --output FILE`."""

from collections.abc import Sequence

from seqtrain.config.compare import PlotSettings as Settings
from seqtrain.config.parser import parse
from seqtrain.reporting.plot import plot


def main(argv: Sequence[str]) -> None:
    plot(parse(Settings, argv, "plot"))
