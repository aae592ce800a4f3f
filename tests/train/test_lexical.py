"""--lexical-init."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.data.lexicon import lexicon
from tests.support.commands import TINY, record, seqtrain
from tests.support.corpora import make_data

sentences = st.sets(st.integers(0, 6), min_size=1)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=30))
def test_the_lexicon_has_the_scores_that_plain_counting_gives(pairs):
    sources, targets = (Counter(t for pair in pairs for t in pair[side]) for side in (0, 1))
    together = Counter((t, s) for source, target in pairs for s in source for t in target)
    scores = {(t, s): 2 * n / (targets[t] + sources[s] + 1) for (t, s), n in together.items()}
    best = {t: max(score for (own, _), score in scores.items() if own == t) for t in targets}
    sides = ([(n, t) for n, pair in enumerate(pairs) for t in sorted(pair[i])] for i in (0, 1))
    found = lexicon(*map(np.array, sides))
    assert {(t, s): score for t, s, score in zip(*found, strict=True)} == pytest.approx(
        {link: score for link, score in scores.items() if score >= 0.2 * best[link[0]]}
    )


def job(data, folder, *flags):
    return "train", data, *TINY, "--cpu", "--max-tokens", 256, "--save-dir", folder, *flags


@pytest.mark.parametrize("joined", [False, True])
def test_each_word_starts_closest_to_its_translation(tmp_path, joined):
    data = make_data(tmp_path, *["--joined-dictionary"] * joined, task="stretch", words=30)
    sharing = ["--share-all-embeddings"] * joined
    seqtrain(*job(data, tmp_path / "run", "--lexical-init", "--stop-at-update", 0, *sharing))
    start = load_checkpoint(tmp_path / "run")
    source, target = (start.model[f"{side}.embed_tokens.weight"] for side in ("encoder", "decoder"))
    words = [f"w{n}" for n in range(30)]
    source_rows = source[[start.vocabulary.source.index(word) for word in words]]
    target_rows = target[[start.vocabulary.target.index(f"t{word}") for word in words]]
    cosines = F.normalize(target_rows) @ F.normalize(source_rows).T
    assert cosines.argmax(1).tolist() == list(range(30))
    assert not target[start.vocabulary.target.pad].any()


def test_it_learns_sooner(tmp_path):
    data = make_data(tmp_path, task="stretch", words=100, train=400)
    for name, flags in (("plain", ()), ("lexical", ("--lexical-init",))):
        tied = "--share-decoder-input-output-embed"
        seqtrain(*job(data, tmp_path / name, "--max-update", 40, tied, *flags))
    plain, lexical = (record(tmp_path / n, "valid")[-1]["loss"] for n in ("plain", "lexical"))
    assert lexical < plain - 0.3


def test_a_checkpoints_weights_stay(data, tmp_path):
    seqtrain(*job(data, tmp_path / "base", "--max-update", 1))
    tuning = "--finetune-from-model", tmp_path / "base" / "checkpoint_last.pt", "--lexical-init"
    seqtrain(*job(data, tmp_path / "tuned", *tuning, "--stop-at-update", 0))
    base, tuned = (load_checkpoint(tmp_path / name).model for name in ("base", "tuned"))
    torch.testing.assert_close(tuned, base, atol=0, rtol=0)


def test_a_sample_of_long_pairs_is_bounded(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("seqtrain.data.lexicon._MOST_LINKS", 500)
    monkeypatch.setattr(
        "seqtrain.train.lexical.lexicon", lambda *sides: seen.extend(sides) or lexicon(*sides)
    )
    data = make_data(tmp_path, lengths=(9, 9))
    seqtrain(*job(data, tmp_path / "run", "--lexical-init", "--stop-at-update", 0))
    assert len(set(seen[0][:, 0])) in (4, 5)  # each pair has 10 x 10 links


@pytest.mark.parametrize(
    ("flags", "problem"),
    [("--decoder-embed-dim 16", "one width"), ("--encoder-embed-path v.txt", "exclude each other")],
)
def test_what_it_cannot_start_is_refused(data, tmp_path, flags, problem):
    refused = seqtrain(*job(data, tmp_path, "--lexical-init", *flags.split()), status=2)
    assert problem in refused.err
