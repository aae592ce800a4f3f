"""`seqtrain check DATA --across SETUP,... [training flags]`."""

from collections.abc import Sequence

from seqtrain.checking.check import check
from seqtrain.config.check import CheckSettings as Settings
from seqtrain.config.check import split_flags
from seqtrain.config.parser import parse


def main(argv: Sequence[str]) -> None:
    own, training = split_flags(argv)
    check(parse(Settings, own, "check"), training)
