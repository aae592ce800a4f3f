"""Generates a data directory of random pairs, to measure a machine that has no corpus."""

from pathlib import Path

import numpy as np

from seqtrain.config.parser import parse
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.metrics.log import muted
from seqtrain.preprocess.prepare import preprocess

_SPECIAL_SYMBOLS = 4


def generate_data(folder: Path, lengths: np.ndarray, vocab_size: int) -> Path:
    """`lengths` [2, N] include the end-of-sentence token. Word frequencies follow Zipf's law."""
    words = np.array([f"w{n}" for n in range(vocab_size - _SPECIAL_SYMBOLS)], dtype=object)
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
    """Draw [2, N] log-normal lengths with a mean near 29. A target's is close to its source's."""
    generator = np.random.default_rng(0)
    source = generator.lognormal(3.2, 0.55, pairs)
    both = np.stack([source, source * generator.lognormal(0.0, 0.15, pairs)])
    return both.round().astype(int).clip(2, longest)
