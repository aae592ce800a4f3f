"""The search against slower routes to the same answer."""

import itertools
from collections import Counter
from threading import Event
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.config.decode import TranslatorOptions
from seqtrain.config.devices import DeviceOptions
from seqtrain.config.search import SearchOptions
from seqtrain.decode.generator import Ensemble, SequenceGenerator, encoder_input
from seqtrain.decode.search import Request, Search
from seqtrain.decode.text import Source
from seqtrain.errors import RunError
from seqtrain.launch.start import single_backend
from seqtrain.ops.cpu import kernels
from seqtrain.ops.cpu.hardware import has_wide_vectors
from seqtrain.ops.cpu.library import library_for
from seqtrain.ops.reference import Ops
from seqtrain.text.dictionary import BOS, EOS, PAD, UNK
from tests.model.pairs import padded
from tests.support.decoding import PRE_NORM, lively_model, random_lines, threads, word_vocabulary

VOCABULARY = word_vocabulary()
SOURCES = [Source(n, VOCABULARY.source.encode(s.split())) for n, s in enumerate(random_lines(12))]
ARCHITECTURES = {
    "post-norm": {},
    "pre-norm, shared": {**PRE_NORM, "share_all_embeddings": True},
    "unequal sides": {"encoder_embed_dim": 12, "decoder_attention_heads": 4},
    "learned positions": {"decoder_learned_pos": True, "layernorm_embedding": True},
    "n-grams": {"encoder_char_ngrams": [2, 3], "char_ngram_buckets": 50},
}


@pytest.fixture(scope="module")
def model():
    return lively_model(VOCABULARY)


def decode(models, sources=SOURCES, batch_size=64, fixed_shapes=False, **flags):
    backend = single_backend(DeviceOptions(cpu=True))
    backend.traces = fixed_shapes
    flags = {"max_len_b": 10, "nbest": flags.get("beam", 5), **flags}
    decoder = SequenceGenerator(models, SearchOptions(**flags), backend, None, batch_size)
    found = {source.number: hypotheses for source, hypotheses in decoder.decode_each(sources)}
    return [found[source.number] for source in sources]


def uncached(model, source, targets, temperature=1.0):
    """[N, T, V] log-probabilities from the training path, with the portable kernels."""
    (batch,) = padded([(source.ids, target) for target in targets])
    hidden = model.bind(Ops())(batch)
    return (hidden @ model.decoder.output_projection.weight.T / temperature).log_softmax(-1)


def picked(log_probs, tokens):
    return log_probs[range(len(tokens)), tokens].tolist()


def assert_same(found, expected):
    assert [[h.tokens for h in n] for n in found] == [[h.tokens for h in n] for n in expected]
    scores = [h.score for n in expected for h in n]
    assert [h.score for n in found for h in n] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cached_scores_equal_uncached_rescoring(architecture):
    model = lively_model(VOCABULARY, **ARCHITECTURES[architecture])
    # Long enough for the caches to grow.
    found = decode([model], lenpen=0.6, min_len=2, max_len_b=30)
    for source, hypotheses in zip(SOURCES, found, strict=True):
        assert len({tuple(h.tokens) for h in hypotheses}) == 5
        log_probs = uncached(model, source, [h.tokens for h in hypotheses])
        for row, hypothesis in zip(log_probs, hypotheses, strict=True):
            expected = picked(row, hypothesis.tokens)
            assert hypothesis.token_scores == pytest.approx(expected, abs=2e-4)
            assert hypothesis.score == pytest.approx(sum(expected) / len(expected) ** 0.6, abs=2e-4)


def test_the_test_model_ends_sentences_unevenly(model):
    assert len({len(h.tokens) for hypotheses in decode([model]) for h in hypotheses}) > 4


def test_an_ensemble_averages_tempered_probabilities(model):
    other = lively_model(VOCABULARY, seed=2, **PRE_NORM)
    found = decode([model, other], temperature=1.5)
    for source, (first, *_) in zip(SOURCES, found, strict=True):
        each = [uncached(m, source, [first.tokens], 1.5)[0].exp() for m in (model, other)]
        expected = picked((sum(each) / 2).log(), first.tokens)
        assert first.token_scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"beam": 1},
        {"max_len_a": 0.7, "max_len_b": 2},
        {"no_repeat_ngram_size": 2, "min_len": 4},
        {"sampling": True, "sampling_topp": 0.8},
    ],
    ids=str,
)
def test_batches_and_shapes_change_nothing(model, flags):
    alone = decode([model], batch_size=1, **flags)
    assert_same(decode([model], **flags), alone)
    assert_same(decode([model], batch_size=5, fixed_shapes=True, **flags), alone)


def test_a_batch_of_several_blocks_changes_nothing(model):
    many = [Source(n, SOURCES[n % 12].ids) for n in range(600)]
    expected = decode([model], max_len_b=4)
    assert_same(decode([model], many, batch_size=600, max_len_b=4), expected * 50)


@pytest.mark.parametrize("flags", [{}, {"lenpen": 2.0}, {"unnormalized": True}], ids=str)
def test_a_wide_beam_equals_exhaustive_search(flags):
    model, source = lively_model(word_vocabulary(2)), Source(0, [4, 5, 5, EOS])
    everything = [
        [*tokens, EOS]
        for n in (1, 2, 3)
        for tokens in itertools.product([BOS, UNK, 4, 5], repeat=n)
    ]
    power = 0 if flags.get("unnormalized") else flags.get("lenpen", 1)
    scores = [
        sum(picked(row, tokens)) / len(tokens) ** power
        for row, tokens in zip(uncached(model, source, everything), everything, strict=True)
    ]
    (found,) = decode([model], [source], beam=100, max_len_b=3, **flags)
    ranked = sorted(zip(scores, everything, strict=True), reverse=True)
    assert [h.tokens for h in found] == [tokens for _, tokens in ranked]


@given(
    width=st.integers(1, 6),
    size=st.integers(5, 3000),
    count=st.integers(2, 12),
    seed=st.integers(0, 99),
)
def test_grouped_top_k_equals_a_plain_one(width, size, count, seed):
    generator = torch.Generator().manual_seed(seed)
    log_probs = torch.randn(3, width, size, generator=generator)
    log_probs[1, :, -2:] += 9  # winners among the tokens that no group holds
    log_probs[2, :, 3:] = -torch.inf
    scores = torch.randn(3, width, generator=generator)
    totals = (log_probs + scores[:, :, None]).flatten(1)
    values, places = Ops().best_continuations(log_probs, scores, count)
    assert torch.equal(values, totals.topk(min(count, width * size)).values)
    assert torch.equal(totals.gather(1, places), values)
    assert all(len(set(row)) == len(row) for row in places.tolist())


@pytest.mark.parametrize("size", [1, 2, 3])
def test_greedy_search_takes_the_best_token_that_repeats_no_ngram(model, size):
    flags = {"beam": 1, "min_len": 12, "max_len_b": 12}
    found = decode([model], no_repeat_ngram_size=size, **flags)
    assert [n[0].tokens for n in found] != [n[0].tokens for n in decode([model], **flags)]
    for source, (hypothesis,) in zip(SOURCES, found, strict=True):
        tokens, log_probs = hypothesis.tokens, uncached(model, source, [hypothesis.tokens])[0]
        for step in range(12):
            seen = {tuple(tokens[i : i + size]) for i in range(step - size + 1)}
            tail = tokens[step - size + 1 : step]
            ranked = log_probs[step].argsort(descending=True).tolist()
            allowed = [t for t in ranked if t not in (PAD, EOS) and (*tail, t) not in seen]
            assert tokens[step] == allowed[0]


def test_length_limits_hold(model):
    found = decode([model], min_len=3, max_len_a=0.5, max_len_b=3)
    for source, hypotheses in zip(SOURCES, found, strict=True):
        assert all(3 <= len(h.tokens) - 1 <= len(source.ids) // 2 + 3 for h in hypotheses)
    short = lively_model(VOCABULARY, max_target_positions=6, decoder_learned_pos=True)
    assert {len(h.tokens) for n in decode([short], min_len=9) for h in n} == {6}


def test_prefixes_are_kept_even_against_other_rules(model):
    prefixes = [[5, 5, 5], [6, EOS], []]
    sources = [Source(n, SOURCES[n].ids, prefix=prefix) for n, prefix in enumerate(prefixes)]
    repeated, whole, free = decode([model], sources, no_repeat_ngram_size=2, min_len=2)
    assert [h.tokens[:3] for h in repeated] == [[5, 5, 5]] * 5
    assert [h.tokens for h in whole] == [[6, EOS]]
    assert_same([free], decode([model], SOURCES[2:3], no_repeat_ngram_size=2, min_len=2))


@pytest.mark.parametrize("flags", [{}, {"sampling_topk": 3}, {"sampling_topp": 0.6}], ids=str)
def test_samples_follow_the_distribution(model, flags):
    sources = [Source(n, SOURCES[0].ids) for n in range(400)]
    found = decode([model], sources, 400, sampling=True, beam=10, max_len_b=1, **flags)
    counts = Counter(h.tokens[0] for hypotheses in found for h in hypotheses)

    chances = uncached(model, SOURCES[0], [[EOS]])[0, 0].exp().tolist()
    ranked = sorted(set(range(len(chances))) - {PAD, EOS}, key=lambda token: -chances[token])
    kept = ranked[: flags.get("sampling_topk")]
    while sum(chances[token] for token in kept[:-1]) >= flags.get("sampling_topp", 2):
        kept.pop()
    total = sum(chances[token] for token in kept)
    assert set(counts) <= set(kept) and counts.total() == 4000
    for token in kept:
        assert counts[token] / 4000 == pytest.approx(chances[token] / total, abs=0.025)


def test_sampling_depends_on_the_seed(model):
    first, again, other = (decode([model], sampling=True, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("sampling", [False, True])
def test_a_diverged_model_is_reported(sampling):
    model = lively_model(VOCABULARY)
    model.decoder.layers[0].fc1.bias[0] = torch.nan
    with pytest.raises(RunError, match="finite score"):
        decode([model], sampling=sampling)


@pytest.mark.parametrize("flags", [{}, {"sampling": True}, {"max_len_a": 1.0, "max_len_b": 0}])
def test_a_batch_in_parts_on_two_threads_is_still_one_batch(model, monkeypatch, flags):
    def decoded():
        options = SearchOptions(**{"max_len_b": 10, "nbest": 5, **flags})
        decoder = SequenceGenerator(
            [model], options, single_backend(DeviceOptions(cpu=True)), None, 64
        )
        return zip(*decoder.decode_batches([SOURCES]), strict=True)

    _, whole = decoded()
    monkeypatch.setattr("seqtrain.decode.generator._SENTENCES_PER_THREAD", 5)
    with threads(2):
        sources, in_parts = decoded()
    assert list(sources) == SOURCES
    assert_same(in_parts, whole)


@pytest.mark.parametrize("steps", [2, 9])
def test_a_search_lays_out_each_of_the_decoders_matrices_once(model, steps):
    if not (library_for(torch.float32) and has_wide_vectors()):
        pytest.skip("needs the C kernels and AVX2")
    with mock.patch.object(kernels, "Projection", wraps=kernels.Projection) as lay_out:
        decode([model], min_len=steps, max_len_b=steps)
    # Two for each attention and for the FFN, and the output projection.
    assert lay_out.call_count == 6 * len(model.decoder.layers) + 1


def test_a_cancelled_search_ends_at_once(model):
    backend, options = single_backend(DeviceOptions(cpu=True)), SearchOptions(min_len=9)
    projection = mock.Mock(wraps=backend.ops.projection(model.decoder.output_projection.weight))
    cancelled = Event()
    cancelled.set()
    with torch.no_grad():
        search = Search(Ensemble([model], [projection], 11, options, backend), options, backend)
        source = encoder_input([model], SOURCES[:1], 32, backend.device)
        search.run(source, [Request(0, longest=10)], cancelled)
    assert projection.call_count == 1


class SureOfOneTranslation:
    """It gives token 4 a chance of 0.9 for 100 steps, and then the end. An early end has 0.05."""

    vocabulary, most_steps = VOCABULARY.in_default_direction(), 121

    def start(self, source):
        self.steps = 0

    def step(self, parents, tokens):
        self.steps += 1
        chances = torch.full((*tokens.shape, len(VOCABULARY.target)), 0.05 / 14)
        chances[:, :, [4, EOS] if self.steps <= 100 else [EOS, 4]] = torch.tensor([0.9, 0.05])
        return [chances.log()]


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_only_translate_waits_for_a_hypothesis_that_is_far_ahead(fixed_shapes):
    backend = single_backend(DeviceOptions(cpu=True))
    backend.traces = fixed_shapes

    def lengths(options):
        (found,) = Search(SureOfOneTranslation(), options, backend).run(None, [Request(0, 120)])
        return [len(hypothesis.tokens) - 1 for hypothesis in found]

    assert lengths(SearchOptions()) == [5, 4, 3, 2, 1]
    waited = lengths(TranslatorOptions(path="-"))
    assert waited[0] == 100 and len(waited) == 5
    # Without length normalisation, the first end is the best: 0.9 * 0.05 against 0.9 ** 101.
    assert lengths(TranslatorOptions(path="-", unnormalized=True))[0] == 1
