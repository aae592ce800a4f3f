"""`generate --scoring wer` beside the real fairseq."""

import random

import pytest

from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from tests.support.commands import seqtrain
from tests.support.decoding import PRE_NORM, lively_checkpoint
from tests.support.fairseq import fairseq_commands, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

WORDS = ["cat", "Cat", "CAT,", "dog.", "do@@", "g", ",", "«»", "it's"]
CASES = [
    "",
    "--remove-bpe --wer-lowercase",
    "--wer-tokenizer 13a --wer-remove-punct",
    "--wer-char-level --wer-remove-punct --wer-lowercase",
]


def test_the_last_line_is_fairseqs(work, tmp_path):
    rng = random.Random(1)
    for name, words in (("train", WORDS), ("test", [*WORDS, "unheard"])):
        sides = ([" ".join(rng.choices(words, k=8)) for _ in range(20)] for _ in range(2))
        work.paired(*sides, prefix=name)
    work.run("train", "--testpref", "test", "--joined-dictionary", into="bin")
    vocabulary = DataDirectory(DataOptions(data="bin")).vocabulary
    lively_checkpoint(tmp_path / "ours.pt", vocabulary, **PRE_NORM)
    seqtrain("export", "--path", "ours.pt", "--format", "fairseq", "--output", "theirs.pt")
    common = "generate bin --cpu --num-workers 0 --beam 1 --max-len-b 9 --scoring wer"
    commands = [f"{common} {case} --path".split() for case in CASES]
    fairseq_commands([f"{n}.out", *words, "theirs.pt"] for n, words in enumerate(commands))
    theirs = [(tmp_path / f"{n}.out").read_text().splitlines()[-1] for n in range(len(CASES))]
    assert [seqtrain(*words, "ours.pt").out.splitlines()[-1] for words in commands] == theirs
    assert len(set(theirs)) == len(CASES)
