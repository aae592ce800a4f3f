from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.config.model import NgramOptions
from seqtrain.model.embeddings import (
    DTYPES,
    NO_NGRAM,
    NgramEmbedding,
    character_ngrams,
    fnv1a,
    weighted_bag,
)
from seqtrain.ops.cpu.torch_ops import TorchCpuOps
from seqtrain.ops.reference import Ops
from seqtrain.optim.parameters import Parameters
from seqtrain.optim.precision import Precision
from seqtrain.text.dictionary import SPECIAL_SYMBOLS
from tests.optim.rig import TracedParameters
from tests.optim.runs import NGRAMS, last, train
from tests.support.commands import record, seqtrain


def bags_of(words, width=2, lengths=(3, 4), buckets=1000, most=8, dtype="fp16"):
    options = NgramOptions(
        encoder_char_ngrams=list(lengths),
        char_ngram_buckets=buckets,
        char_ngram_max_per_token=most,
        char_ngram_dtype=dtype,
    )
    return NgramEmbedding(
        options, SimpleNamespace(symbols=words, special_symbols=SPECIAL_SYMBOLS), width
    )


def test_ngrams_are_cut_by_code_point_and_hashed_as_in_fasttext():
    assert character_ngrams("cat", 3, 4) == ["<ca", "cat", "at>", "<cat", "cat>"]
    assert character_ngrams("fü", 3, 6) == ["<fü", "fü>", "<fü>"]
    assert (fnv1a("<ca"), fnv1a("<fü")) == (1066916747, 365038320)


def test_special_symbols_have_no_ngrams_and_long_words_are_cut():
    *specials, cat, long = bags_of([*SPECIAL_SYMBOLS, "cat", "caterpillar"]).token_buckets.tolist()
    assert specials == [[NO_NGRAM] * 8] * 4
    assert (cat[0], cat[5:]) == (747, [NO_NGRAM] * 3)
    assert long == [fnv1a(ngram) % 1000 for ngram in character_ngrams("caterpillar", 3, 3)[:8]]


def test_the_worked_bag():
    table = torch.tensor([[1.0, 2], [3, 4], [5, 6]], requires_grad=True)
    weights = torch.tensor([[0.5, 2], [0, 0], [-1, 0]], requires_grad=True)
    bags = weighted_bag(table[torch.tensor([[0, 2], [0, 0], [2, 0]])], weights)
    bags.backward(torch.tensor([[1.0, 2], [7, 7], [3, -1]]))
    assert bags.tolist() == [[10.5, 13], [0, 0], [-5, -6]]
    assert table.grad.tolist() == [[0.5, 1], [0, 0], [-1, 5]]
    assert weights.grad[weights != 0].tolist() == [5, 17, 9]


def gradients(bags, tokens, upstream, route, ops):
    """The bags, and the gradients of embeddings and weights after two batches."""
    weights, bags.ops = None, ops
    if route != "autograd":
        bags.table.sparse = bags.importance.sparse = route != "dense"
        kind = TracedParameters if route == "masked" else Parameters
        weights = kind(bags, Precision("fp16"), torch.device("cpu"), 0)
    for _ in range(2):
        result = bags(tokens)
        result.backward(upstream / 2)
    if weights is None:
        return result, bags.table.weight.grad, bags.importance.weight.grad
    assert bags.table.weight.dtype == bags.table.fixed_dtype
    weights.all_reduce()
    return result, *(parameter.dense_grad for parameter in weights.trained)


ROUTES = ["autograd", "dense", "sparse", "masked"]


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_beyond_the_range_of_the_half_matrix_stay_finite(route):
    bags = bags_of(["a"], buckets=1)
    bags.table.weight.data.fill_(300)
    bags.importance.weight.data.fill_(1000)
    upstream = torch.full((1, 1, 2), 200.0)
    _, rows, weights = gradients(bags, torch.tensor([[0]]), upstream, route, Ops())
    assert (rows.tolist(), weights.item()) == ([[200_000] * 2], 120_000)


@pytest.mark.parametrize("route", ROUTES)
@given(
    words=st.lists(st.text("abü字", max_size=6) | st.just("<unk>"), min_size=1, max_size=5),
    buckets=st.integers(1, 12),
    most=st.integers(1, 9),
    dtype=st.sampled_from(list(DTYPES)),
    make_ops=st.sampled_from([Ops, TorchCpuOps]),
    seed=st.integers(0, 99),
)
def test_both_gradients_match_float64(route, words, buckets, most, dtype, make_ops, seed):
    generator = torch.Generator().manual_seed(seed)
    bags = bags_of(words, 3, (2, 3), buckets, most, dtype)
    for parameter in bags.parameters():
        parameter.data.normal_(generator=generator)
    tokens = torch.randint(len(words), (2, 4), generator=generator)
    upstream = torch.randn(2, 4, 3, generator=generator)

    table = bags.table.weight.detach().to(DTYPES[dtype]).double()
    importance = bags.importance.weight.detach().double()
    sums = torch.zeros(8, 3, dtype=torch.float64)
    row_grads, weight_grads = torch.zeros_like(table), torch.zeros_like(importance)
    for token, total, grad in zip(
        tokens.flatten(), sums, upstream.double().view(8, 3), strict=True
    ):
        ngrams = [] if words[token] == "<unk>" else character_ngrams(words[token], 2, 3)[:most]
        for row in (fnv1a(ngram) % buckets for ngram in ngrams):
            total += importance[row] / len(ngrams) * table[row]
            row_grads[row] += importance[row] / len(ngrams) * grad
            weight_grads[row] += grad @ table[row] / len(ngrams)

    expected = [x.float() for x in (sums.view(2, 4, 3), row_grads, weight_grads)]
    ours = gradients(bags, tokens, upstream, route, make_ops())
    torch.testing.assert_close(list(ours), expected, atol=5e-6, rtol=1e-5)


@pytest.mark.parametrize("precision", ["--precision=fp32", "--memory-efficient-bf16"])
def test_the_half_matrix_has_a_master_in_which_small_updates_add_up(data, tmp_path, precision):
    tables = []
    for updates in (1, 2):
        train(data, tmp_path, *NGRAMS, precision, "--lr", 1e-6, updates=updates)
        tables.append(last(tmp_path).model["encoder.embed_ngrams.table.weight"])
    change = (tables[1] - tables[0]).abs()
    assert (change > 0).float().mean() > 0.2
    assert change.max() < 2e-6


def test_a_checkpoint_carries_the_hashing_and_spells_unknown_words(data, tmp_path):
    train(data, tmp_path, *NGRAMS, "--char-ngram-max-per-token", 5, "--char-ngram-dtype", "bf16")
    path, trained = tmp_path / "checkpoint_last.pt", record(tmp_path, "valid")[-1]["loss"]
    validated = seqtrain("validate", data, "--path", path, "--batch-size", 8).out
    assert float(validated.split("| loss ")[1].split()[0]) == pytest.approx(trained, abs=6e-4)

    lines = b"w1 cat\nw1 dog\nw1 cat\n"
    shown = seqtrain("interactive", data, "--path", path, "--max-len-b", 2, stdin=lines).out
    cat, dog, again = (line.split("\t")[1] for line in shown.split("\n") if line.startswith("H-"))
    assert cat == again != dog


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoder-char-ngrams 3 4 --share-all-embeddings", "and --share-all-embeddings exclude"),
        ("--encoder-char-ngrams 4 3", "shorter length first"),
        ("--encoder-char-ngrams 0 3", "at least 1"),
        ("--char-ngram-buckets 10", "needs --encoder-char-ngrams"),
    ],
)
def test_flags_that_cannot_work_are_refused(data, tmp_path, flags, message):
    assert message in train(data, tmp_path, *flags.split(), status=2).err
