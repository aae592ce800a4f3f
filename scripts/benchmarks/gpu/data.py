"""Generates a data directory. Its arguments are a folder, pairs, types and the longest length."""

import sys
from pathlib import Path

from seqtrain.parity.generated import generate_data, wmt_like_lengths

if __name__ == "__main__":
    folder, (pairs, types, longest) = Path(sys.argv[1]), map(int, sys.argv[2:])
    folder.mkdir()
    generate_data(folder, wmt_like_lengths(pairs, longest), types)
