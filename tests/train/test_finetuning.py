"""Starting from a model: what it passes on, other vocabularies, and frozen parameters."""

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.cli.demo_corpus import write_corpus
from tests.support.commands import curve, record, seqtrain
from tests.train.jobs import assert_same_weights, train, weights

ALL_EMBEDDINGS = {
    "encoder.embed_tokens.weight": "source",
    "decoder.embed_tokens.weight": "target",
    "decoder.output_projection.weight": "target",
}


def preprocessed(folder, words):
    """Each word is more frequent than the next, so their order is the dictionary's."""
    folder.mkdir()
    lines = "".join(" ".join(words[: count + 1]) + "\n" for count in range(len(words)))
    for side in ("src", "tgt"):
        (folder / f"text.{side}").write_text(lines)
    texts = ("--trainpref", folder / "text", "--validpref", folder / "text")
    seqtrain("preprocess", "-s", "src", "-t", "tgt", *texts, "--destdir", folder / "bin")
    return folder / "bin"


def fine_tune(base, save_dir, *words, status=0):
    """No flag says what the model is."""
    start = ("--finetune-from-model", base / "checkpoint_last.pt", "--max-update", 1)
    return seqtrain("train", *words, *start, "--save-dir", save_dir, status=status)


STILL = ("--optimizer", "adam", "--lr", 0, "--max-tokens", 999)


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train(data, folder, "--max-update 3 --activation-fn gelu --dropout 0.2")
    return folder


def test_the_model_is_inherited_unless_a_flag_says_otherwise(data, base, tmp_path):
    fine_tune(base, tmp_path, data, *STILL, "--dropout", 0.3)
    settings = record(tmp_path, "run")[0]["settings"]
    assert (settings["activation_fn"], settings["dropout"]) == ("gelu", 0.3)
    assert curve(tmp_path, "num_updates") == [1]
    assert_same_weights(base, tmp_path)


@pytest.mark.parametrize("sharing", ["", "--share-decoder-input-output-embed"])
def test_shared_words_keep_their_rows_and_new_ones_get_fresh_rows(tmp_path, sharing):
    old = [f"old{n}" for n in range(12)]
    train(preprocessed(tmp_path / "old", old), tmp_path / "base", f"--max-update 1 {sharing}")
    kept, added = old[:4:-1], [f"new{n}" for n in range(20)]
    data = preprocessed(tmp_path / "new", added[:10] + kept + added[10:])
    out = fine_tune(tmp_path / "base", tmp_path / "run", data, *STILL).out
    assert out.count("11 tokens keep their rows, 20 are new, 5 are dropped") == 2

    before, after = (load_checkpoint(tmp_path / n / "checkpoint_last.pt") for n in ("base", "run"))
    for key, side in ALL_EMBEDDINGS.items():
        old_rows, new_rows = (
            dict(zip(getattr(c.vocabulary, side).symbols, c.model[key].tolist(), strict=True))
            for c in (before, after)
        )
        assert all(new_rows[word] == old_rows[word] for word in [*kept, "</s>"])
        assert all(
            any(new_rows[word]) and new_rows[word] not in old_rows.values() for word in added
        )


def test_a_dictionary_of_the_same_size_in_another_order_is_never_misread(tmp_path):
    words = [f"w{n}" for n in range(12)]
    first = preprocessed(tmp_path / "first", words)
    train(first, tmp_path / "base", "--max-update 5")
    for language in ("src", "tgt"):
        entries = (first / f"dict.{language}.txt").read_text().splitlines(keepends=True)
        (tmp_path / f"{language}.txt").write_text("".join(reversed(entries)))
    text, other = tmp_path / "first" / "text", tmp_path / "other"
    seqtrain(
        *("preprocess", "-s", "src", "-t", "tgt", "--trainpref", text, "--validpref", text),
        *("--srcdict", tmp_path / "src.txt", "--tgtdict", tmp_path / "tgt.txt", "--destdir", other),
    )
    model = tmp_path / "base" / "checkpoint_last.pt"
    fine_tune(tmp_path / "base", tmp_path / "adopted", other, *STILL)
    fine_tune(tmp_path / "base", tmp_path / "kept", other, *STILL, "--keep-vocabulary")
    train(other, tmp_path / "resumed", f"--restore-file {model} --lr 0 --max-update 6")
    seqtrain("validate", other, "--path", model, "--metrics-file", tmp_path / "metrics.jsonl")

    expected = record(tmp_path / "base", "valid")[-1]["loss"]
    for run in ("adopted", "kept", "resumed", "."):
        assert record(tmp_path / run, "valid")[-1]["loss"] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(tmp_path / "base", tmp_path / "kept")


def test_freeze_holds_just_the_matching_parameters(data, base, tmp_path):
    flags = ("--optimizer", "adam", "--lr", 0.01, "--weight-decay", 0.1, "--max-tokens", 999)
    fine_tune(base, tmp_path, data, *flags, "--freeze", "encoder.*", "*.fc1.weight")
    before, after = weights(base), weights(tmp_path)
    for name in (name for name in before if name.endswith("weight")):
        frozen = name.startswith("encoder.") or name.endswith(".fc1.weight")
        assert torch.equal(before[name], after[name]) == frozen, name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze encodr.*", "encodr.*"),
        ("--freeze *", "nothing to train"),
        ("--encoder-ffn-embed-dim 16", "fc1"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(data, base, tmp_path, flags, message):
    assert message in fine_tune(base, tmp_path, data, *STILL, *flags.split(), status=2).err


def test_text_gets_the_models_tokenizer_under_a_recipe_and_from_the_saved_config(tmp_path):
    write_corpus(tmp_path, {"general": 60, "special": 30}, seed=1)
    common = f"--valid-size 5 --data-cache {tmp_path}/cache --trainpref {tmp_path}"
    base, first, second = (tmp_path / name for name in ("base", "first", "second"))
    train(None, base, f"{common}/general -s en -t de --spm-vocab-size 100 --max-update 1")
    fine_tune(base, first, *f"{common}/special".split())
    seqtrain("train", "--config", first / "config.toml", "--save-dir", second)

    before, after = (
        load_checkpoint(run / "checkpoint_last.pt").vocabulary for run in (base, first)
    )
    assert after.source == before.source
    assert after.source_tokenizer.sentencepiece_model == before.source_tokenizer.sentencepiece_model
    assert_same_weights(first, second)


def test_text_for_fairseqs_checkpoint_needs_its_dictionaries(data, base, tmp_path):
    model = tmp_path / "checkpoint_last.pt"
    seqtrain("export", "--path", base / model.name, "--format", "fairseq", "--output", model)
    text = f"""--trainpref {data.parent}/train --validpref {data.parent}/valid -s src -t tgt
        --data-cache {tmp_path}/cache --max-update 1"""
    assert "--srcdict" in fine_tune(tmp_path, tmp_path / "run", *text.split(), status=2).err
    text += f" --srcdict {data}/dict.src.txt --joined-dictionary"
    fine_tune(tmp_path, tmp_path / "run", *text.split(), *STILL)
    expected = record(base, "valid")[-1]["loss"]
    assert record(tmp_path / "run", "valid")[-1]["loss"] == pytest.approx(expected, rel=1e-5)
