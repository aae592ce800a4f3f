"""Learned SentencePiece models, a model for each side, and fastBPE's codes."""

import itertools
import json
import sys
import unicodedata
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given, settings

from seqtrain.config.data import DataOptions, SubwordSamplingOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.data.subword_sampling import resampled
from tests.support.commands import seqtrain
from tests.support.decoding import lively_checkpoint
from tests.support.scripts import SENTENCES, TEXTS
from tests.train.jobs import train

nfc = partial(unicodedata.normalize, "NFC")
RELEASED = "--spm-normalization", "nmt_nfkc", "--no-spm-byte-fallback"


def through_ids(vocabulary, text):
    tokenizer, dictionary = vocabulary.target_tokenizer, vocabulary.target
    return tokenizer.decode(dictionary.decode(dictionary.encode(tokenizer.encode(text))))


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def learned(request, tmp_path_factory):
    """It has seen every other sentence, so the rest need bytes."""
    folder = tmp_path_factory.mktemp("learned")
    (folder / "c.tsv").write_text("".join(f"{s}\t{s}\n" for s in SENTENCES[1::2] * 3), "utf-8")
    flags = ["--spm-vocab-size", 150, "--spm-model-type", request.param, "--destdir", folder / "d"]
    seqtrain("preprocess", "-s", "en", "-t", "de", "--trainpref", folder / "c.tsv", *flags)
    return DataDirectory(DataOptions(data=str(folder / "d"))).vocabulary


@settings(max_examples=300)
@given(text=TEXTS)
def test_any_text_comes_back_but_for_white_space_and_composed_accents(learned, text):
    written, back = " ".join(text.split()), through_ids(learned, text)
    assert nfc(back) == nfc(written)
    assert back == written or nfc(written) != written
    assert through_ids(learned, nfc(text)) == nfc(written)


def test_every_single_character_comes_back(learned):
    assigned = (c for c in map(chr, range(0x30000)) if unicodedata.category(c) not in ("Cn", "Cs"))
    text = " ".join(itertools.filterfalse(str.isspace, assigned))
    assert through_ids(learned, text) == text


def test_every_letter_is_composed_and_all_white_space_is_a_space(learned):
    characters = list(map(chr, range(sys.maxunicode + 1)))
    decomposed = (c for c in characters if not unicodedata.is_normalized("NFD", c))
    letters = " ".join(c for c in decomposed if nfc(c) == c)
    assert through_ids(learned, unicodedata.normalize("NFD", letters)) == letters
    assert through_ids(learned, "a\u0302\u0323 \u00e2\u0323") == "ậ ậ"
    assert through_ids(learned, f"a{''.join(filter(str.isspace, characters))}b") == "a b"


def test_a_model_writes_what_it_learned_character_for_character(work):
    sources, targets = ["hello", "cells", "hours"], SENTENCES[:3]
    work.paired(sources, targets)
    flags = """--trainpref c -s en -t de --disable-validation --spm-vocab-size 150 --dropout 0
        --data-cache cache --lr 0.005 --max-update 60 --save-interval 60"""
    train(None, "run", flags)
    out = seqtrain("translate", "--path", "run/checkpoint_last.pt", "--input", "c.en").out
    assert out.splitlines() == targets


@pytest.mark.parametrize("flags", [[], RELEASED], ids=["bytes", "released"])
def test_unseen_characters_reach_the_model_or_are_counted_with_their_lines(work, flags):
    work.paired(["a dog", "a dog runs 🐕", "Москва"], ["a", "a 🐕", "a"], "t")
    work.run(work.paired(["a dog runs"], ["a"]), "--spm-vocab-size", 30, "--testpref", "t", *flags)
    model = lively_checkpoint(Path("model.pt"), work.open().vocabulary)
    search = "--path", model, "--cpu", "--max-len-b", 2
    said = seqtrain("translate", *search, "--no-guard", "--input", "t.en").err
    lines = seqtrain("generate", work.last, *search, "--remove-bpe", "sentencepiece").out
    if flags:
        (warning,) = (line for line in said.splitlines() if "unknown" in line)
        assert "2 source token(s)" in warning and "t.en, line 2; t.en, line 3" in warning
    else:
        assert "unknown" not in said
        assert "S-2\tМосква\n" in lines and "T-1\ta 🐕\n" in lines


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("more", [[], ["--spm-per-language"]])
def test_sampled_splits_spell_the_same_text_and_keep_symbols_whole(work, kind, more):
    sources = [f"<2de> {sentence}{{name}}" for sentence in SENTENCES] * 4
    flags = ["--spm-vocab-size", 250, "--spm-model-type", kind, "--spm-sample-size", 16, *more]
    work.run(work.paired(sources, SENTENCES[::-1] * 4), *flags, "--spm-symbols", "<2de>", "{name}")
    directory = work.open()
    usual, vocabulary = directory.subset("train"), directory.vocabulary
    sampled = resampled(usual, vocabulary, SubwordSamplingOptions(sentencepiece_alpha=0.3), 1, 1)
    assert sampled.target.lengths.sum() != usual.target.lengths.sum()
    for dataset in (usual, sampled):
        assert work.texts(dataset, vocabulary) == list(zip(sources, SENTENCES[::-1] * 4))  # noqa: B905
        tokens = vocabulary.source.decode(dataset.source.gather(range(len(dataset))))
        assert tokens.count("<2de>") == tokens.count("{name}") == len(sources)
        assert "<0xE2>" in vocabulary.source


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "\uff21½ é 大"),
        (["--spm-normalization", "identity"], "\uff21½ e\u0301 大"),
        (["--spm-normalization", "nmt_nfkc"], "A1\u20442 é 大"),
        (["--spm-normalization", "nmt_nfkc_cf"], "a1\u20442 é 大"),
        (["--no-spm-byte-fallback"], "\uff21½ é <unk>"),
    ],
)
def test_flags_choose_the_normalisation_and_the_bytes(work, flags, expected):
    work.run(work.paired(["\uff21½"], ["é"]), "--spm-vocab-size", 30, *flags)
    assert through_ids(work.open().vocabulary, "\uff21½\u00a0e\u0301 大") == expected


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_plain_text_is_split_as_without_bytes_and_under_nfkc(work, prose, kind):
    splits = []
    for flags in ([], RELEASED):
        work.run(work.paired(*prose), "--spm-vocab-size", 120, "--spm-model-type", kind, *flags)
        splits.append(work.open().vocabulary.target_tokenizer.encode_all(prose[1]))
    assert splits[0] == splits[1]


def test_a_size_that_is_just_enough_under_nfkc_is_enough(work):
    corpus = work.paired(["a b c"], ["\uff41 \uff42 \uff43"])
    assert "alone need 8" in work.run(corpus, "--spm-vocab-size", 7, *RELEASED, status=2)
    assert "alone need 11" in work.run(corpus, "--spm-vocab-size", 7, status=2)
    work.run(corpus, "--spm-vocab-size", 8)
    assert work.pairs() == [("a b c", "\uff41 \uff42 \uff43")]


def test_a_learned_model_that_is_reused_still_has_no_unknown_character(work):
    work.run(work.paired(["a b"], ["x y"]), "--spm-vocab-size", 30)
    work.run(work.paired(["a"], ["x"]), "--sentencepiece-model", work.last / "sentencepiece.model")
    assert through_ids(work.open().vocabulary, "b y 大") == "b y 大"


def test_each_language_gets_its_own_model_learned_or_given(work, prose):
    def pieces(path, line):
        return sentencepiece.SentencePieceProcessor(model_file=path).encode(line, out_type=str)

    def first_pair():
        directory = work.open()
        dataset, vocabulary = directory.subset("train"), directory.vocabulary
        return vocabulary.source.decode(dataset.source[0]), vocabulary.target.decode(
            dataset.target[0]
        )

    work.run(work.paired(*prose), "--spm-vocab-size", 60, "--spm-per-language", into="own")
    source, target = "own/en.sentencepiece.model", "own/de.sentencepiece.model"
    expected = pieces(source, prose[0][0]), pieces(target, prose[1][0])
    assert first_pair() == expected and pieces(source, prose[1][0]) != expected[1]
    assert "ö" in work.open().vocabulary.target and "ö" not in work.open().vocabulary.source
    assert json.loads((work.last / "codecs.json").read_text())["version"] == 2

    both = "--sentencepiece-model", source, "--target-sentencepiece-model", target
    work.run("c", *both, "--joined-dictionary")
    assert first_pair() == expected and "ö" in work.open().vocabulary.source
    assert (
        work.open(source_lang="de", target_lang="en").vocabulary.source_tokenizer.encode(
            prose[1][0]
        )
        == expected[1]
    )

    more = "--srcdict", "own/dict.en.txt", "--tgtdict", "own/dict.de.txt", "--testpref", "c"
    assert target in work.run(None, *more, *both[:2], into="own", status=2)
    work.run(None, *more, *both, into="own")
    assert work.pairs("test") == work.pairs()


FAST_CODES = "t h 90\nth e</w> 80\n"


@pytest.mark.parametrize("flags", [[], ["--bpe", "fastbpe"]])
def test_fastbpe_codes_split_the_text(work, flags):
    work.write("de.codes", "#version: 0.2\nd i\n")
    codes = "--bpe-codes", work.write("codes", FAST_CODES)
    work.run(work.paired(["the then th"], ["the die"]), *codes, *flags, "--dataset-impl", "raw")
    # An end of word is a symbol of its own kind, so neither merge applies to the last word.
    assert work.files("*.en")["train.en-de.en"] == b"the th@@ e@@ n t@@ h\n"
    if not flags:
        work.run("c", *codes, "--target-bpe-codes", "de.codes", "--dataset-impl", "raw")
        assert work.files("*.de")["train.en-de.de"] == b"t@@ h@@ e di@@ e\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bpe subword_nmt --bpe-codes fast", "fast, line 1: expected two symbols to merge, f"),
        ("--bpe fastbpe --bpe-codes mixed", "mixed, line 3: expected two symbols to merge and a"),
        ("--bpe fastbpe", "Name the file with --bpe-codes"),
        ("--bpe fastbpe --spm-vocab-size 30", "--bpe fastbpe cannot be applied"),
        ("--bpe fastbpe --sentencepiece-model m", "does not go with --bpe fastbpe"),
        ("--target-sentencepiece-model m", "needs --sentencepiece-model"),
        ("--target-bpe-codes fast", "needs --bpe-codes"),
        ("--spm-per-language", "needs --spm-vocab-size"),
        ("--spm-normalization identity", "needs --spm-vocab-size"),
        ("--spm-vocab-size 30 --spm-symbols </s>", "is a piece already"),
        ("--spm-vocab-size 30 --spm-symbols <b> <b>", "is a piece already"),
        ("--spm-vocab-size 30 --spm-symbols a▁b", "U+2581"),
    ],
)
def test_what_cannot_work_is_refused(work, flags, message):
    work.write("fast", FAST_CODES)
    work.write("mixed", f"{FAST_CODES}a b\n")
    assert message in work.run(work.paired(["a"], ["x"]), *flags.split(), status=2)
