import json
from pathlib import Path

import pytest

from tests.support.commands import seqtrain
from tests.support.decoding import as_input, lively_checkpoint, word_vocabulary

SHORT = ["--cpu", "--max-len-b", 10, "--no-guard"]  # The faults of random weights are the subject.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two models with random weights, from src to tgt, whose words are w0 to w11."""
    folder = tmp_path_factory.mktemp("models")
    limits = {"max_source_positions": 64, "max_target_positions": 64}
    return [
        lively_checkpoint(folder / f"{seed}.pt", word_vocabulary(), seed, **limits)
        for seed in (1, 2)
    ]


def translate(model, lines, *flags):
    words = ["translate", "--path", model, *SHORT, *flags]
    return seqtrain(*words, stdin=as_input(lines)).out.splitlines()


def write_pairs(sources, references, prefix="test", languages=("src", "tgt")):
    for language, lines in zip(languages, (sources, references), strict=True):
        Path(f"{prefix}.{language}").write_bytes(as_input(lines))
    return prefix


def run(*words, status=0):
    return seqtrain("evaluate", *SHORT, *words, status=status)


def evaluate(*words, status=0):
    """Return the JSON report."""
    run(*words, "--json", "report.json", status=status)
    return json.loads(Path("report.json").read_text())
