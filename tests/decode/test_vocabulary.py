"""Special ids and the decoder's first tokens come from the vocabulary, and from nowhere else."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.config.data import BatchOptions, DataOptions
from seqtrain.data.dataset import Dataset, InMemorySentences
from seqtrain.data.directory import DataDirectory
from seqtrain.data.sampler import BatchSampler
from seqtrain.decode.text import Source
from seqtrain.ops.reference import Ops
from seqtrain.text.languages import Languages, TokenPlacement
from tests.data.corpora import MODES
from tests.decode.test_search import decode
from tests.model.pairs import sums_of
from tests.support.commands import seqtrain
from tests.support.corpora import make_data
from tests.support.decoding import (
    assert_same_lines,
    lively_model,
    random_lines,
    save_model,
    with_other_special_ids,
    word_vocabulary,
)

SOURCES, TARGETS = ([*random_lines(20, seed=seed), "w1 unheard w2"] for seed in (1, 2))
LANGUAGE = "w7"


@pytest.fixture(scope="module")
def model():
    return lively_model(word_vocabulary())


def with_language_token(model):
    vocabulary = model.vocabulary
    start = vocabulary.target.eos, vocabulary.target.index(LANGUAGE)
    return lively_model(replace(vocabulary, decoder_start=start))


def encoded(lines, dictionary):
    return [dictionary.encode(line.split()) for line in lines]


def batches_for(model, mode, targets=TARGETS):
    """An epoch's batches, and a filler."""
    vocabulary = model.vocabulary
    dataset = Dataset(
        "train",
        InMemorySentences(encoded(SOURCES, vocabulary.source)),
        InMemorySentences(encoded(targets, vocabulary.target)),
    )
    options = BatchOptions(**MODES[mode])
    epoch = BatchSampler(
        dataset, vocabulary, options, model.options, seed=1, training=True, static_shapes=True
    ).batches(1)
    return [*map(epoch.batch, range(len(epoch))), epoch.filler(0)]


def symbols(ids, dictionary):
    return np.array(dictionary.symbols)[np.asarray(ids)]


def translations(model, prefix=(), **flags):
    """The symbols of each hypothesis, and its score."""
    vocabulary = model.vocabulary
    sentences = encoded(SOURCES, vocabulary.source)
    sources = [Source(number, ids, prefix=prefix) for number, ids in enumerate(sentences)]
    found = [h for hypotheses in decode([model], sources, **flags) for h in hypotheses]
    return [symbols(h.tokens, vocabulary.target).tolist() for h in found], [h.score for h in found]


@pytest.mark.parametrize("mode", MODES)
def test_other_special_ids_give_the_corresponding_batches_and_the_same_loss(model, mode):
    other = with_other_special_ids(model)
    usual, permuted = model.vocabulary, other.vocabulary
    for expected, batch in zip(batches_for(model, mode), batches_for(other, mode), strict=True):
        sources = symbols(expected.source.tokens, usual.source)
        assert (symbols(batch.source.tokens, permuted.source) == sources).all()
        labels = symbols(expected.labels, usual.target)
        assert (symbols(batch.labels, permuted.target) == labels).all()
        inputs = np.char.replace(symbols(expected.target.tokens, usual.target), "</s>", "<pad>")
        assert (symbols(batch.target.tokens, permuted.target) == inputs).all()
        loss, _ = sums_of(model, expected, Ops(), smoothing=0.1)
        torch.testing.assert_close(sums_of(other, batch, Ops(), smoothing=0.1)[0], loss)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize(
    "flags", [{}, {"min_len": 4, "no_repeat_ngram_size": 2}, {"unkpen": -2.0}], ids=str
)
def test_other_special_ids_give_the_same_translations(model, flags, fixed_shapes):
    texts, scores = translations(model, **flags)
    found = translations(with_other_special_ids(model), fixed_shapes=fixed_shapes, **flags)
    assert found == (texts, pytest.approx(scores, abs=1e-4))


@pytest.mark.parametrize("mode", MODES)
def test_a_forced_token_is_batched_like_a_first_word(model, mode):
    expected = batches_for(model, mode, [f"{LANGUAGE} {line}" for line in TARGETS])
    torch.testing.assert_close(batches_for(with_language_token(model), mode), expected)


def test_a_forced_token_is_searched_like_a_prefix_and_left_out_of_the_text(model):
    texts, scores = translations(model, [model.vocabulary.target.index(LANGUAGE)], min_len=2)
    found = translations(with_language_token(model), min_len=1)
    assert found == ([text[1:] for text in texts], pytest.approx(scores, abs=1e-4))


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_tokens_that_only_sources_hold_are_never_given(fixed_shapes):
    languages = Languages(("src", "tgt"), "__{}__", TokenPlacement(("tgt",)))
    marked = word_vocabulary().with_languages(languages).with_tags(["<bt>", "w3"])
    markers = set(marked.target.indices(["__src__", "__tgt__", "<bt>"]))
    sources = [Source(n, marked.source.encode(s.split())) for n, s in enumerate(SOURCES)]

    def tokens_given(vocabulary):
        flags = {"sampling": True, "temperature": 10.0, "fixed_shapes": fixed_shapes}
        found = decode([lively_model(vocabulary)], sources, **flags)
        return {token for hypotheses in found for each in hypotheses for token in each.tokens}

    assert markers <= tokens_given(replace(marked, languages=None, tags=()))
    found = tokens_given(marked)
    assert not markers & found and marked.target.index("w3") in found


def test_padding_in_a_prefix_leaves_the_choice_free(model):
    assert translations(model, [model.vocabulary.target.pad]) == translations(model)


def test_a_checkpoint_keeps_other_special_ids_and_generates_from_fairseqs_data(tmp_path):
    data = make_data(tmp_path)
    model = lively_model(DataDirectory(DataOptions(data=str(data))).vocabulary)
    outputs = []
    for name, each in (("usual", model), ("other", with_other_special_ids(model))):
        path = save_model(tmp_path / f"{name}.pt", each, each.vocabulary)
        assert load_checkpoint(path).vocabulary == each.vocabulary
        flags = ["--cpu", "--max-len-b", 6, "--truncate-source", "--max-source-positions", 4]
        outputs.append(seqtrain("generate", data, "--path", path, *flags).out)
    assert_same_lines(*outputs)
