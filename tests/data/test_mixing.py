"""What an epoch holds, when corpora have weights and tags, and when directions have shares."""

import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqtrain.data.mixing import even_draw
from tests.support.commands import TINY, seqtrain
from tests.support.multilingual import PAIRS, sentence, write_text
from tests.support.plans import task_of

# A pair's first word tells its corpus, and no two pairs are the same.
REAL = [[0, n // 4, n % 4] for n in range(12)]
SYNTHETIC = [[1, n // 8, n % 8] for n in range(40)]
TEXT = "-s en -t de --trainpref real synthetic"


@pytest.fixture(autouse=True)
def _corpora(work):
    write_text(Path("real"), ("en", "de", "fr"), REAL)
    write_text(Path("synthetic"), ("en", "de"), SYNTHETIC)


def job(flags):
    common = "--max-tokens 100 --disable-validation"
    cache = "--data-cache cache" if "--trainpref" in flags else ""
    return [*shlex.split(f"{flags} {common} {cache}"), *TINY]


def epochs(flags, count=1):
    """For each, how often it holds each source, as tokens."""
    _, task = task_of(*job(flags))
    vocabulary = task.vocabulary
    datasets = map(task.training_set, range(1, count + 1))
    return [
        Counter(" ".join(vocabulary.source.decode(dataset.source[i])) for i in range(len(dataset)))
        for dataset in datasets
    ]


def sources(numbers, times, prefix="", language="en"):
    return Counter({prefix + sentence(each, language): times for each in numbers})


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 100)), min_size=1, max_size=5))
def test_an_even_draw_takes_a_dataset_s_pairs_equally_often_but_for_one(asked):
    sizes, counts = zip(*asked, strict=True)
    drawn = np.bincount(even_draw(sizes, counts, np.random.default_rng(0)), minlength=sum(sizes))
    for own, count in zip(np.split(drawn, np.cumsum(sizes)[:-1]), counts, strict=True):
        assert own.sum() == count and np.ptp(own) <= 1


def in_one_directory():
    seqtrain("preprocess", *TEXT.split(), "--destdir", "both")
    return "both"


def in_two_directories():
    in_one_directory()
    for name in ("real", "synthetic"):
        dictionaries = "--srcdict", "both/dict.en.txt", "--tgtdict", "both/dict.de.txt"
        words = "-s", "en", "-t", "de", "--trainpref", name, "--destdir", f"{name}-bin"
        seqtrain("preprocess", *words, *dictionaries)
    return "real-bin:synthetic-bin"


def as_numbered_shards():
    in_two_directories()
    for path in Path("synthetic-bin").glob("train.*"):
        path.rename(Path("real-bin", path.name.replace("train", "train1")))
    return "real-bin"


def as_text():
    return TEXT


@pytest.mark.parametrize(
    "data", [as_text, in_one_directory, in_two_directories, as_numbered_shards]
)
def test_each_corpus_has_its_weight_and_its_tag(data):
    first, second = epochs(f"{data()} --corpus-weights 3 0.25 --corpus-tags - '<bt>'", 2)
    for epoch in (first, second):
        tagged = epoch - sources(REAL, 3)
        assert epoch.total() == 36 + 10 and len(tagged) == 10
        assert tagged <= sources(SYNTHETIC, 1, "<bt> ")
    assert first != second


@pytest.mark.parametrize("data", [as_text, in_one_directory, as_numbered_shards])
def test_upsample_primary_repeats_the_first_corpus(data):
    assert epochs(f"{data()} --upsample-primary 4") == [sources(REAL, 4) + sources(SYNTHETIC, 1)]


def test_a_corpus_may_lack_some_directions_and_its_tag_follows_the_language_token():
    flags = f"--lang-pairs {PAIRS} --trainpref real synthetic --sampling-method concat"
    (epoch,) = epochs(f"{flags} --corpus-weights 2 1 --corpus-tags - '<bt>'")
    expected = sources(REAL, 2, "__fr__ ")
    for target, source in (("de", "en"), ("en", "de")):
        expected += sources(REAL, 2, f"__{target}__ ", source)
        expected += sources(SYNTHETIC, 1, f"__{target}__ <bt> ", source)
    assert epoch == expected


def test_a_tag_is_one_token_under_a_tokenizer_that_would_split_it():
    seqtrain("preprocess", *TEXT.split(), "--spm-vocab-size", 20, "--destdir", "d")
    flags = f"{TEXT} --sentencepiece-model d/sentencepiece.model"
    (plain,), (tagged,) = epochs(flags), epochs(f"{flags} --corpus-tags '<law>' '<law>'")
    assert tagged == {f"<law> {source}": count for source, count in plain.items()}


def test_subword_sampling_leaves_language_tokens_and_tags_whole():
    """The first tag is a piece of the text as well."""
    flags = f"--lang-pairs {PAIRS} --trainpref real synthetic --spm-vocab-size 30"
    flags += " --corpus-tags \u2581en '<bt>' --sampling-method concat"
    (usual,) = epochs(flags)
    (sampled,) = epochs(f"{flags} --sentencepiece-enable-sampling --sentencepiece-alpha 0.9")

    def starts(epoch):
        return Counter(tuple(source.split()[:2]) for source in epoch.elements())

    assert any("\u2581en" in source.split()[2:] for source in usual + sampled)
    assert sampled != usual and starts(sampled) == starts(usual)


@pytest.mark.parametrize(
    ("flags", "french"),
    [
        ("--sampling-method concat", 12),
        ("", 20),  # 52 * (12 / 52) ** (1 / 1.5)
        ("--sampling-temperature 2", 25),
        ("--sampling-method uniform", 52),
        ("--sampling-weights-from-file weights.json", 13),
        ("""--sampling-weights '{"en-de": 2, "en-fr": 1, "de-en": 2}'""", 26),
    ],
)
def test_the_largest_direction_is_seen_once_and_the_others_in_their_shares(flags, french):
    Path("weights.json").write_text('{"main:en-de": 4, "main:en-fr": 1, "main:de-en": 4}')
    (epoch,) = epochs(f"--lang-pairs {PAIRS} --trainpref real synthetic {flags}")
    by_target = Counter(source.split()[0] for source in epoch.elements())
    assert by_target == {"__de__": 52, "__en__": 52, "__fr__": french}


def test_an_epoch_does_not_grow_with_a_small_direction_s_weight():
    weights = """'{"en-de": 1, "en-fr": 1e6, "de-en": 1}'"""
    (epoch,) = epochs(
        f"--lang-pairs {PAIRS} --trainpref real synthetic --sampling-weights {weights}"
    )
    assert epoch.total() == pytest.approx(1.5 * (52 + 12 + 52), abs=2)


def test_an_epoch_can_have_a_given_size():
    flags = f"--lang-pairs {PAIRS} --trainpref real synthetic --sampling-method uniform"
    (epoch,) = epochs(f"{flags} --virtual-data-size 30")
    assert list(Counter(source.split()[0] for source in epoch.elements()).values()) == [10] * 3


def test_virtual_epochs_hold_each_pair_once_between_them():
    flags = f"--lang-pairs {PAIRS} --trainpref real synthetic --sampling-method concat"
    parts = epochs(f"{flags} --virtual-epoch-size 50", 3)
    assert [part.total() for part in parts] == [50, 50, 16]
    assert [sum(parts, Counter())] == epochs(flags)


def test_the_log_shows_each_share():
    flags = f"--lang-pairs {PAIRS} --trainpref real synthetic --corpus-tags - '<bt>'"
    log = seqtrain("train", *job(flags), "--max-update", 1).out
    assert "en-fr: 12 pairs, 16.1% of training; each is drawn 1.67 times an epoch" in log
    assert "(from synthetic.en, line 1): 40 pairs, tagged <bt>; an epoch holds 40" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--corpus-weights 1", "has 1 value(s), but en-de has 2 training corpora"),
        ("--corpus-weights 1 2 --corpus-tags a", "Give one for each corpus"),
        ("--corpus-weights 1 0", "--corpus-weights"),
        ("--corpus-tags - 'two words'", "a tag is one word"),
        ("--corpus-weights 1 2 --upsample-primary 2", "--upsample-primary"),
        ("--sampling-temperature 2", "needs --lang-pairs"),
    ],
)
def test_what_cannot_be_mixed_is_refused(flags, message):
    assert message in seqtrain("train", *job(f"{TEXT} {flags}"), "--max-update", 1, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sampling-method uniform --sampling-temperature 5", "needs --sampling-method temp"),
        ("--sampling-method concat --virtual-data-size 9", "temperature or uniform"),
        ("--sampling-weights-from-file w --sampling-method uniform", "exclude each other"),
        ("""--sampling-weights '{"en-de": 1}'""", "weight of en-fr is missing"),
        ("""--sampling-weights '{"en-de": "1"}'""", "weight of en-de is '1'"),
        ("--sampling-weights-from-file real.en", "real.en: this is not a JSON object"),
        ("--langs en,de", "--lang-pairs has fr, which the list of languages lacks"),
    ],
)
def test_sampling_that_would_not_be_as_asked_is_refused(flags, message):
    words = job(f"--lang-pairs {PAIRS} --trainpref real {flags}")
    assert message in seqtrain("train", *words, "--max-update", 1, status=2).err
