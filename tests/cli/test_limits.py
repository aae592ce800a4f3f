"""A full disk under each writer, and deep nesting in each file and flag that can hold it."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from seqtrain.errors import InputError, RunError
from seqtrain.io import outputs
from seqtrain.io.nested import MAX_DEPTH, parse_json
from seqtrain.text.byte_bpe import ByteBpe
from tests.stored.test_version_1 import CHECKPOINT, STORED
from tests.support.commands import seqtrain
from tests.support.corpora import write_corpus

resource = pytest.importorskip("resource")

DEEP = "[" * 5000
NESTINGS = {"open": DEEP, "closed": DEEP + "]" * 5000, "just parsable": "[" * 400 + "]" * 400}


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # A cut .pyc file breaks imports.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", ["hf", "ctranslate2", "fairseq", "average", "preprocess"])
def test_s81_a_disk_that_fills_at_any_file_gives_4_and_leaves_nothing(tmp_path, writer):
    words = ["export", "--path", CHECKPOINT, "--format", writer, "--output"]
    if writer == "ctranslate2":
        pytest.importorskip("ctranslate2")
    elif writer == "average":
        words = ["average", "--inputs", CHECKPOINT, "--output"]
    elif writer == "preprocess":
        text = write_corpus(tmp_path / "text") / "train"
        words = ["preprocess", "-s", "src", "-t", "tgt", "--trainpref", text, "--destdir"]
    seqtrain(*words, whole := tmp_path / "whole")
    sizes = {path.stat().st_size for path in (whole.iterdir() if whole.is_dir() else [whole])}
    (full := tmp_path / "full").mkdir()
    for size in sorted(size * 9 // 10 for size in sizes):
        with files_limited_to(size):
            outcome = seqtrain(*words, full / "out", status=None)
        assert outcome.status == 4 and "cannot be written: File too large" in outcome.err
        assert str(full / "out") in outcome.err and os.listdir(full) == []


def test_s81_a_tokenizer_that_does_not_fit_is_a_full_disk_too(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    with (
        pytest.raises(RunError, match="out: cannot be written: File too large"),
        files_limited_to(10),
        outputs.replace_directory(tmp_path / "out", lambda name: False) as folder,
    ):
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "line",
    [
        *(f"lr = {text}" for text in NESTINGS.values()),
        f"lr{'.a' * 1500} = 1",
        f"seed = {'9' * 5000}",
    ],
    ids=[*NESTINGS, "dotted", "long number"],
)
def test_s81_deep_nesting_in_a_configuration_file_gives_2(tmp_path, line):
    (tmp_path / "deep.toml").write_text(line)
    error = seqtrain("train", "data", "--config", tmp_path / "deep.toml", status=2).err
    assert "deep.toml" in error


@pytest.mark.parametrize(
    "word",
    [DEEP, *(f'{{"a": {text}}}' for text in NESTINGS.values()), "{'a': " + "-" * 50_000 + "1}"],
    ids=["bare", *NESTINGS, "signs"],
)
def test_s81_deep_nesting_in_a_flag_gives_2_and_a_short_message(word):
    error = seqtrain("translate", "--path", CHECKPOINT, "--model-overrides", word, status=2).err
    assert "--model-overrides" in error and len(error) < 500


def test_s81_deep_nesting_in_a_data_directory_or_a_tokenizer_is_named(tmp_path):
    data = shutil.copytree(STORED / "data", tmp_path / "data")
    (data / "codecs.json").write_text(DEEP)
    assert "codecs.json" in seqtrain("validate", data, "--path", CHECKPOINT, "--cpu", status=2).err
    with pytest.raises(InputError, match="nested more than"):
        ByteBpe("a b").numbered(str(data / "codecs.json"))


def test_s81_the_limit_counts_depth_and_not_brackets():
    for value in ([[]] * 500, "[" * 500, json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)):
        assert parse_json(json.dumps(value, indent=1)) == value
    with pytest.raises(ValueError, match="nested more than"):
        parse_json(b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1))
