import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from seqtrain.config.data import DataOptions
from seqtrain.config.preprocess import CacheOptions, PreparationOptions
from seqtrain.corpus import inputs
from seqtrain.data import indexed
from seqtrain.io import lock
from seqtrain.preprocess import cache, tokens
from seqtrain.preprocess import prepare as preprocessing
from tests.support.commands import child_environment


def test_carriage_returns_neither_split_lines_nor_enter_tokens(work):
    for source, target in ((b"a b\rc\nd\n", b"x\ny\n"), (b"a b c\r\nd\r\n", b"x\r\ny\r\n")):
        work.run(work.paired(source, target))
        assert work.pairs() == [("a b c", "x"), ("d", "y")]


def test_byte_order_marks_change_nothing(work):
    work.run(work.paired(b"a b\nb c\n", b"x\ny\n"))
    clean = work.files()
    work.run(work.paired(b"\xef\xbb\xbfa b\n\xef\xbb\xbfb c\n", b"\xef\xbb\xbfx\ny\n"))
    assert work.files() == clean


def test_a_blank_line_keeps_the_alignment_and_is_reported(work):
    corpus = work.paired(b"a\n\nc\n", b"x\ny\nz\n")
    assert "blank pairs: 1 (c.en, line 2), kept" in work.run(corpus)
    assert work.pairs() == [("a", "x"), ("", "y"), ("c", "z")]
    assert "blank pairs: 1 (c.en, line 2), removed" in work.run(corpus, "--remove", "blank")
    assert work.pairs() == [("a", "x"), ("c", "z")]
    assert work.open().subset("train").locate(1) == "c.en, line 3"


def test_unequal_line_counts_stop_with_both_names(work):
    said = work.run(work.paired(b"a\nb\nc\n", b"x\ny\n"), status=2)
    assert "c.en has 3 lines, but c.de has 2" in said
    said = work.run(work.paired(b"a\n" * 5000, b"x\n" * 9001), status=2)
    assert "c.en has 5,000 lines, but c.de has 9,001" in said
    work.run(work.paired(b"a\nb", b"x\ny\n"))
    assert work.pairs() == [("a", "x"), ("b", "y")]


def test_another_encoding_stops_with_line_and_remedy(work):
    said = work.run(work.paired(b"ok\ncaf\xe9\n", b"x\ny\n"), status=2)
    assert "c.en, line 2: this is not UTF-8" in said
    assert "iconv" in said and "--encoding" in said


def test_a_named_encoding_applies_to_the_corpus_and_not_to_dictionaries(work):
    corpus = work.paired("café\n".encode("cp1252"), "süß\n".encode("cp1252"))
    flags = ["--validpref", corpus, "--srcdict", work.write("d", "café 1\n")]
    work.run(corpus, *flags, "--encoding", "Windows-1252")
    assert work.pairs() == work.pairs("valid") == [("café", "süß")]


def test_a_sentencepiece_vocabulary_serves_as_dictionary(work):
    corpus = work.paired("▁a ▁b\n", "x\n")
    work.run(corpus, "--srcdict", work.write("by-hand", "▁a 1\n"))
    by_hand = work.files()
    work.run(corpus, "--srcdict", work.write("m.vocab", "<unk>\t0\n<s>\t0\n</s>\t0\n▁a\t-3.2\n"))
    assert work.files() == by_hand
    assert work.open().vocabulary.source.symbols == ["<s>", "<pad>", "</s>", "<unk>", "▁a"]


def test_a_repeated_symbol_stops_unless_it_overwrites(work):
    corpus = work.paired("a b\n", "x\n")
    said = work.run(corpus, "--srcdict", work.write("d", "a 5\nb 3\na 1\n"), status=2)
    assert "'a' is listed twice, on lines 1 and 3" in said
    work.run(corpus, "--srcdict", work.write("d", "a 5\nb 3\na 1 #fairseq:overwrite\n"))
    reloaded = work.open().vocabulary.source
    assert (len(reloaded), reloaded.index("a"), reloaded.index("b")) == (7, 6, 5)
    assert work.open().subset("train").source[0].tolist() == [6, 5, 2]


@pytest.mark.parametrize(
    ("train", "flags", "message"),
    [
        ("typo", [], "typo.en: there is no such file"),
        ("c.en", [], "one side of a corpus"),
        ("c", ["--validpref", "typo.tsv"], "typo.tsv: there is no such file"),
        ("c", ["--valid-size", "2"], "leaves none to train on"),
        ("c", ["--spm-vocab-size", "5"], "the characters alone need"),
        ("c", ["--sentencepiece-model", "c.en"], "not a whole SentencePiece model"),
        ("c", ["--bpe", "subword_nmt"], "--bpe-codes"),
        ("c", ["--bpe-codes", "c.en"], "c.en, line 1: expected two symbols"),
        ("c", ["--srcdict", "c.en"], 'c.en, line 1: expected "<token> <count>"'),
        ("c", ["--columns", "1", "2"], "--columns is for"),
        ("c", ["--encoding", "klingon"], "expected an encoding such as"),
        ("c", ["--encoding", "base64"], "expected an encoding such as"),
        ("c", ["--destdir", "c.en/data"], "the data directory cannot be written"),
        (",", [], "--trainpref has an empty name"),
        ("c", ["--validpref", ""], "--validpref has an empty name"),
        ("c", ["--destdir", ""], "--destdir is empty"),
        (None, ["--testpref", "c"], "without --srcdict"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(work, train, flags, message):
    work.paired("a\nb\n", "x\ny\n")
    assert message in work.run(train, *flags, status=2)


def test_a_directory_takes_new_subsets_but_no_new_dictionary(work):
    work.run(work.paired("a\n", "x\n"), into="bin")
    before = work.files("*")
    assert "would be replaced" in work.run("c", into="bin", status=2)
    reuse = ["--srcdict", "bin/dict.en.txt", "--tgtdict", "bin/dict.de.txt"]
    work.run(None, *reuse, "--testpref", work.paired("a\n", "", "t"), into="bin", status=2)
    assert work.files("*") == before
    said = work.run(None, *reuse, "--testpref", work.paired("a\nb\n", "x\nx\n", "t"), into="bin")
    assert "25.00% unknown (t.en, line 2)" in said
    assert work.pairs("test") == [("a", "x"), ("<unk>", "x")]


def test_nothing_that_other_files_of_a_directory_rely_on_is_replaced(work):
    flags = ["--tokenizer", "moses", "--spm-vocab-size", 20]
    work.run(work.paired("a b\n", "x y\n"), *flags, into="bin")
    other_pair = ["-s", "fr", "-t", "it", "--spm-vocab-size", 20]
    said = work.run(work.write("o.tsv", "c\tz\n"), *other_pair, into="bin", status=2)
    assert "sentencepiece.model" in said
    source_only = ["--only-source", "--srcdict", "bin/dict.en.txt", "--tokenizer", "moses"]
    assert "train.en-de.de.idx" in work.run("c", *source_only, into="bin", status=2)
    work.run(None, "--testpref", "c", *source_only, into="bin")
    assert work.open().vocabulary.target_tokenizer.describe() == "moses + sentencepiece"


def test_a_full_disk_leaves_nothing(work, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(indexed, "write_mmap", fail)
    assert "No space left" in work.run(work.paired("a\n", "x\n"), status=4)


def test_held_out_pairs_are_seeded_written_out_and_absent_from_training(work, prose):
    corpus = work.paired(*(side + side[:200] for side in prose))
    flags = ["--valid-size", 30, "--test-size", 20, "--spm-vocab-size", 60]
    work.run(corpus, *flags)
    train, valid, test = map(work.pairs, ("train", "valid", "test"))
    assert (len(train), len(valid), len(test)) == (550, 30, 20)
    assert not set(train) & {*valid, *test}
    assert {*train, *valid, *test} == set(zip(*prose, strict=True))
    assert (work.last / "test.de").read_text("utf-8").splitlines() == [t for _, t in test]
    work.run(corpus, *flags)
    assert work.pairs("test") == test
    work.run(corpus, *flags, "--seed", 2)
    assert work.pairs("test") != test


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_learned_model_is_joint_repeatable_and_lossless(work, prose, kind):
    flags = ["--spm-vocab-size", 120, "--spm-model-type", kind, "--spm-sample-size", 300]
    assert "from 300 sentences" in work.run(work.paired(*prose), *flags)
    vocabulary, first = work.open().vocabulary, work.files("*.model", "*.bin")
    assert vocabulary.source == vocabulary.target
    assert len(vocabulary.source) == 120 + 256
    assert work.pairs() == list(zip(*prose, strict=True))
    work.run("c", *flags)
    assert work.files("*.model", "*.bin") == first
    work.run("c", "--sentencepiece-model", work.last / "sentencepiece.model")
    assert work.pairs() == list(zip(*prose, strict=True))


@pytest.mark.slow
def test_workers_and_block_sizes_change_nothing(work, prose, monkeypatch):
    work.run(work.paired(*prose), "--spm-vocab-size", 100)
    alone = work.files()
    monkeypatch.setattr(inputs, "BLOCK_PAIRS", 33)
    monkeypatch.setattr(tokens, "_PAIRS_PER_WORKER", 10)
    monkeypatch.setattr(tokens, "_CHUNK_TOKENS", 100)
    work.run("c", "--spm-vocab-size", 100, "--workers", 2)
    assert work.files() == alone


@pytest.mark.slow
def test_preprocess_needs_neither_torch_nor_a_utf8_locale(work):
    work.write("bücher.tsv", "Français\t中文\ngrößer\t大\n")
    code = (
        "import sys; from seqtrain.cli.main import main;"
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "preprocess", "-s", "en", "-t", "de"]
    command += ["--trainpref", "bücher.tsv", "--columns", "Français", "中文"]
    ascii_only = child_environment(LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    done = subprocess.run(command, env=ascii_only, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert Path("data-bin/dict.de.txt").read_text("utf-8").startswith("大 1\n")


@dataclass(kw_only=True)
class FromText(DataOptions, PreparationOptions, CacheOptions):
    """What train has."""


def test_a_subset_is_added_but_never_replaced_by_other_text(work):
    work.run(work.paired("a b\n", "x y\n"), into="bin")
    add = "--srcdict", "bin/dict.en.txt", "--tgtdict", "bin/dict.de.txt", "--testpref"
    for _ in range(2):
        work.run(None, *add, work.paired("a\n", "x\n", "first"), into="bin")
    before = work.files("*", ".*")
    message = work.run(None, *add, work.paired("b\n", "y\n", "second"), into="bin", status=2)
    assert "different text would replace the subset test" in message
    assert work.files("*", ".*") == before and work.pairs("test") == [("a", "x")]


def test_of_two_commands_that_share_a_destdir_one_is_refused(work, monkeypatch):
    write, refusals = preprocessing._write_directory, []

    def start_another_and_write(*arguments):
        refusals.append(work.run(work.paired("b\n", "y\n", "other"), into="bin", status=2))
        return write(*arguments)

    monkeypatch.setattr(lock, "GRACE_SECONDS", 0)
    monkeypatch.setattr(preprocessing, "_write_directory", start_another_and_write)
    work.run(work.paired("a\n", "x\n"), into="bin")
    assert "bin: another job" in refusals[0] and work.pairs() == [("a", "x")]
    assert not work.files(".*")


def cached(settings):
    return Path(cache.cached_directory(settings)[0])


def test_damaged_data_in_the_cache_is_prepared_again(work):
    corpus = work.paired("a b\n", "x y\n")
    settings = FromText(source_lang="en", target_lang="de", trainpref=[corpus], data_cache="cache")
    (cached(settings) / "dict.en.txt").write_text("b 1\na 1\n")
    work.last = cached(settings)
    assert work.pairs() == [("a b", "x y")]


def test_the_cache_prepares_once_for_each_content_and_setting(work, monkeypatch):
    runs, real = [], preprocessing.build_directory
    monkeypatch.setattr(cache, "build_directory", lambda *args: runs.append(args) or real(*args))
    languages = {"source_lang": "en", "target_lang": "de"}
    settings = FromText(**languages, trainpref=[work.paired("a\n", "x\n")], data_cache="cache")
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(cached, [settings] * 4))
    assert cached(replace(settings, trainpref=[work.paired("a\n", "x\n", "copy")])) == folder
    assert len(runs) == 1
    assert cached(replace(settings, joined_dictionary=True)) != folder
    work.paired("b\n", "x\n")
    work.last = cached(settings)
    assert work.pairs() == [("b", "x")]


def test_the_cache_key_holds_the_encoding(work):
    corpus = work.paired("a\n", "x\n")
    settings = FromText(source_lang="en", target_lang="de", trainpref=[corpus], data_cache="cache")
    keys = [
        cached(replace(settings, encoding=encoding)).name for encoding in (None, "cp1252", "cp1251")
    ]
    assert len(set(keys)) == 3
