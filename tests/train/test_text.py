"""One step from text, recipes, and the saved configuration."""

import re
import shlex

import pytest

from seqtrain import parse_args
from seqtrain.cli.demo_corpus import write_corpus
from seqtrain.config.recipes import RECIPES
from tests.support.commands import TINY_MODEL, curve, record, seqtrain
from tests.support.corpora import make_data
from tests.train.jobs import assert_same_weights, train


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_corpus(folder, {"train": 80, "valid": 10}, seed=1)
    return (
        f"--trainpref {folder}/train --validpref {folder}/valid -s en -t de --data-cache {folder}"
    )


def settings_of(run):
    return record(run, "run")[-1]["settings"]


def test_text_alone_gets_a_printed_recipe_and_a_config_that_repeats_the_run(text, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    out = seqtrain("train", *text.split(), "--max-update", 1, "--save-dir", first).out
    name, flags = re.search(r"\| recipe (\S+): (.*)", out).groups()
    assert name == "auto" == settings_of(first)["recipe"]
    printed = parse_args(
        [*text.split(), *shlex.split(flags), "--max-update=1", f"--save-dir={first}"]
    )
    assert printed.to_dict() == {**settings_of(first), "recipe": None}

    out = seqtrain("train", "--config", first / "config.toml", "--save-dir", second).out
    assert "| recipe " not in out and "learning" not in out
    assert curve(second) == curve(first)
    assert_same_weights(first, second)
    translate = ("translate", "--path", first / "checkpoint_last.pt", "--max-len-b", 3)
    assert len(seqtrain(*translate, stdin=b"A man sees a child.\n").out.splitlines()) == 1


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "finetune"])
def test_each_recipe_runs_on_a_data_directory_with_two_dictionaries(tmp_path, recipe):
    data = make_data(tmp_path, task="stretch", train=40)
    flags = ["--recipe", recipe, *TINY_MODEL, "--max-tokens", 64, "--max-update", 1]
    seqtrain("train", data, *flags, "--save-dir", tmp_path / "run")
    settings = settings_of(tmp_path / "run")
    assert (settings["max_tokens"], settings["share_all_embeddings"]) == (64, False)
    assert len(curve(tmp_path / "run")) == 1


def test_choosing_a_recipe_passes_over_rows_that_are_to_be_removed(tmp_path):
    rows = [f"a b{n}\tx y{n}" for n in range(20)]
    (tmp_path / "pairs.tsv").write_text("\n".join([*rows[:9], "alone", *rows[9:], ""]))
    flags = f"""--trainpref {tmp_path}/pairs.tsv -s en -t de --valid-size 2 --max-epoch 1
        --data-cache {tmp_path}/cache --save-dir {tmp_path}/run""".split()
    assert "--remove malformed" in seqtrain("train", *flags, status=2).err
    seqtrain("train", *flags, "--remove", "malformed")
    assert sum(curve(tmp_path / "run", "nsentences")) == 18


def test_the_cache_follows_the_texts_content(tmp_path):
    flags = f"""--trainpref {tmp_path}/train --valid-size 5 -s en -t de --max-epoch 1
        --data-cache {tmp_path}/cache --no-save"""
    for size, prepared in ((30, 1), (30, 1), (45, 2)):
        write_corpus(tmp_path, {"train": size}, seed=1)
        train(None, tmp_path / "run", flags)
        assert sum(curve(tmp_path / "run", "nsentences")) == size - 5
        assert len(list(tmp_path.glob("cache/*/dict.en.txt"))) == prepared


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainpref {0}/train -s en -t de --optimizer adam", "no text to validate on"),
        ("--trainpref {0}/train --valid-size 2", "languages are missing"),
        ("--trainpref {0}/typo --valid-size 2 -s en -t de", "typo"),
    ],
)
def test_what_is_missing_is_named(tmp_path, flags, message):
    write_corpus(tmp_path, {"train": 9}, seed=1)
    words = [*flags.format(tmp_path).split(), "--data-cache", tmp_path, "--save-dir", tmp_path]
    assert message in seqtrain("train", *words, status=2).err


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sampling_differs_by_epoch_repeats_by_seed_and_survives_a_resume(text, tmp_path, kind):
    plain = f"{text} --spm-vocab-size 120 --spm-model-type {kind}"
    sampled = f"{plain} --sentencepiece-enable-sampling"
    train(None, tmp_path / "plain", f"{plain} --max-epoch 1")
    train(None, tmp_path / "whole", f"{sampled} --max-epoch 3")
    train(None, tmp_path / "split", f"{sampled} --max-update 3")
    train(None, tmp_path / "split", f"{sampled} --max-epoch 3")
    train(None, tmp_path / "other", f"{sampled} --max-epoch 1 --seed 2")

    def tokens(kind, *runs):
        return [entry["ntokens"] for run in runs for entry in record(tmp_path / run, kind)]

    assert len(set(tokens("epoch", "plain", "whole", "other"))) == 5
    assert len(set(tokens("valid", "plain", "whole", "other"))) == 1
    assert curve(tmp_path / "split") == curve(tmp_path / "whole")
    assert_same_weights(tmp_path / "split", tmp_path / "whole")


def test_an_encoding_is_saved_with_the_run_and_refused_with_a_data_directory(data, tmp_path):
    (tmp_path / "c.tsv").write_bytes("café crème\tsüß\n".encode("cp1252") * 8)
    words = ["--trainpref", tmp_path / "c.tsv", "-s", "en", "-t", "de", "--disable-validation"]
    words += [*TINY_MODEL, "--max-update", 1, "--data-cache", tmp_path / "cache"]
    seqtrain("train", *words, "--encoding", "windows-1252", "--save-dir", tmp_path / "run")
    assert 'encoding = "cp1252"' in (tmp_path / "run" / "config.toml").read_text()
    (dictionary,) = tmp_path.glob("cache/*/dict.de.txt")
    assert "ß" in dictionary.read_text("utf-8")
    refusal = seqtrain("train", data, "--encoding", "cp1252", status=2).err
    assert "--encoding applies to the text of --trainpref" in refusal
