"""A data directory of generated pairs, for measuring a machine that has no data."""

from pathlib import Path

import numpy as np

from seqtrain.config.parser import parse
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.metrics.log import muted
from seqtrain.preprocess.prepare import preprocess

_SPECIAL_SYMBOLS = 4


def generate_data(folder: Path, lengths: np.ndarray, types: int) -> Path:
    """`lengths` [2, N] count the end marker. Words follow Zipf's law, so that a loss soon falls."""
    words = np.array([f"w{number}" for number in range(types - _SPECIAL_SYMBOLS)], dtype=object)
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    generator = np.random.default_rng(0)
    for language, sizes in zip(("src", "tgt"), lengths - 1, strict=True):
        drawn = words[(len(words) ** generator.random(sizes.sum())).astype(int) - 1]
        lines = (" ".join(line) + "\n" for line in np.split(drawn, sizes.cumsum()[:-1]))
        (folder / f"train.{language}").write_text("".join(lines))
    flags = ["-s", "src", "-t", "tgt", "--joined-dictionary", "--srcdict", f"{folder}/dict.txt"]
    flags += ["--trainpref", f"{folder}/train", "--destdir", f"{folder}/data"]
    with muted():
        preprocess(parse(PreprocessSettings, flags, "preprocess"))
    return folder / "data"


def wmt_like_lengths(pairs: int, longest: int = 250) -> np.ndarray:
    """[2, N]: log-normal, with a mean of about 29, and targets that follow their sources."""
    generator = np.random.default_rng(0)
    source = generator.lognormal(3.2, 0.55, pairs)
    both = np.stack([source, source * generator.lognormal(0.0, 0.15, pairs)])
    return both.round().astype(int).clip(2, longest)
