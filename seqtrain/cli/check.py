"""`seqtrain check DATA --across SETUP,... [training flags]`."""

from collections.abc import Sequence

from seqtrain.config.parity import CheckSettings as Settings
from seqtrain.config.parity import split_flags
from seqtrain.config.parser import parse
from seqtrain.parity.check import check


def main(argv: Sequence[str]) -> None:
    own, training = split_flags(argv)
    check(parse(Settings, own, "check"), training)
