"""One model for several directions, through the real commands."""

from pathlib import Path

import pytest

import seqtrain as api
from seqtrain.checkpoint.files import load_checkpoint
from tests.support.commands import TINY, curve, record, seqtrain, seqtrain_process
from tests.support.multilingual import PAIRS, make_fairseq_data, meanings, sentence, write_text

JOB = [*TINY, "--cpu", "--dropout", 0, "--max-tokens", 128, "--no-epoch-checkpoints"]
JOB += "--encoder-normalize-before", "--decoder-normalize-before"
PLACEMENTS = [
    "",
    "--encoder-langtok src --decoder-langtok",
    "--encoder-langtok src --decoder-langtok --lang-tok-replacing-bos-eos --lang-tok-style mbart",
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_fairseq_data(tmp_path_factory.mktemp("languages"))


@pytest.fixture(scope="module")
def models(corpus):
    for number, flags in enumerate(PLACEMENTS):
        job = *JOB, *flags.split(), "--pack", "--max-epoch", 10, "--lr", 0.01
        job += "--sampling-method", "uniform", "--validate-interval", 5, "--save-interval", 5
        seqtrain("train", corpus, "--lang-pairs", PAIRS, *job, "--save-dir", corpus / str(number))
    return [corpus / str(number) for number in range(len(PLACEMENTS))]


def share_in(language, lines):
    words = " ".join(lines).split()
    return sum(word.startswith(language) for word in words) / len(words)


@pytest.mark.parametrize("number", range(len(PLACEMENTS)))
def test_the_direction_is_chosen_when_decoding(corpus, models, number):
    path = models[number] / "checkpoint_last.pt"
    english = [sentence(each, "en") for each in meanings(10, "0testen-fr")]
    translator = api.load(path, cpu=True, max_len_b=8, guard=False)
    for target in ("de", "fr"):
        lines = translator.translate(english, source_lang="en", target_lang=target)
        assert share_in(target, lines) > 0.8
    flags = "--path", path, "--cpu", "--max-len-b", 8, "-s", "en", "-t", "fr"
    assert (
        seqtrain(
            "translate", *flags, "--no-guard", stdin="\n".join(english).encode()
        ).out.splitlines()
        == lines
    )
    printed = seqtrain("generate", corpus, *flags).out.splitlines()
    found = {int(line[2:].split()[0]): line.split("\t")[2] for line in printed if line[:2] == "D-"}
    assert [found[index] for index in range(10)] == lines


def test_a_missing_or_unknown_language_lists_the_known_ones(models):
    path = models[0] / "checkpoint_last.pt"
    missing = seqtrain("translate", "--path", path, "--cpu", "-s", "en", status=2).err
    assert "several target languages" in missing and "de, fr, en" in missing
    with pytest.raises(api.InputError, match=r"(?s)no source language 'cs'.*en, de"):
        api.load(path, cpu=True, source_lang="cs")
    with pytest.raises(api.InputError, match="several source languages"):
        api.load(path, cpu=True).translate(["en1"], target_lang="fr")
    flags = "--path", path, "--cpu", "-s", "de", "-t", "fr"
    assert "not trained on de to fr" in seqtrain("translate", *flags, stdin=b"de1").err
    refusal = seqtrain("translate", *flags, "--decoder-langtok", status=2).err
    assert "trained without --decoder-langtok" in refusal


def test_validation_reports_the_mean_and_then_each_direction(corpus, models):
    mean, *each = record(models[1], "valid")[-4:]
    assert [entry["subset"] for entry in each] == [f"valid.{pair}" for pair in PAIRS.split(",")]
    assert mean["subset"] == "valid"
    assert mean["loss"] == pytest.approx(sum(entry["loss"] for entry in each) / 3)
    means = [entry["loss"] for entry in record(models[1], "valid")[::4]]
    assert mean["best"]["loss"] == pytest.approx(min(means), abs=1e-3)
    flags = "--path", models[1] / "checkpoint_last.pt", "--cpu", "--lang-pairs", PAIRS
    log = seqtrain("validate", corpus, *flags).out
    for entry in (mean, *each):
        assert f"'{entry['subset']}' subset | loss {round(entry['loss'], 3):g} " in log


def test_the_mean_of_the_directions_bleu_picks_the_best_checkpoint(corpus, models, tmp_path):
    base = models[1] / "checkpoint_last.pt"
    job = corpus, "--lang-pairs", PAIRS, *JOB, "--finetune-from-model", base, "--max-update", 1
    job += "--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 8}', "--save-dir", tmp_path
    seqtrain("train", *job, "--best-checkpoint-metric", "bleu", "--maximize-best-checkpoint-metric")
    mean, *each = (entry["bleu"] for entry in record(tmp_path, "valid")[-4:])
    assert mean == pytest.approx(sum(each) / 3) and len(set(each)) == 3
    best = load_checkpoint(tmp_path / "checkpoint_best.pt").progress.best
    assert best == pytest.approx(mean, abs=0.01)
    model = "--path", tmp_path / "checkpoint_best.pt", "--cpu", "--beam", 1, "--max-len-b", 8
    for pair, bleu in zip(PAIRS.split(","), each, strict=True):
        words = "-s", pair[:2], "-t", pair[3:], "--gen-subset", "valid", "--scoring", "sacrebleu"
        assert f"BLEU = {bleu:.2f} " in seqtrain("generate", corpus, *model, *words).out


@pytest.mark.parametrize(
    "flags", ["--pack", "--task translation_multi_simple_epoch --sampling-method uniform"]
)
def test_a_run_resumes_exactly(corpus, tmp_path, flags):
    job = corpus, "--lang-pairs", PAIRS, *JOB, *flags.split(), "--decoder-langtok"
    job += "--dropout", 0.1, "--virtual-epoch-size", 120, "--max-update", 26
    seqtrain("train", *job, "--save-dir", tmp_path / "whole")
    for stop in (("--stop-at-update", 9), ()):
        seqtrain("train", *job, *stop, "--save-dir", tmp_path / "resumed")
    assert curve(tmp_path / "resumed") == curve(tmp_path / "whole")
    assert curve(tmp_path / "whole", "epoch")[-1] > 3


def test_fine_tuning_on_one_pair_keeps_the_language_tokens(corpus, models, tmp_path):
    base = models[1] / "checkpoint_last.pt"
    job = *JOB, "-s", "en", "-t", "fr", "--lr", 1e-9, "--max-update", 1, "--save-dir", tmp_path
    seqtrain("train", corpus, *job, "--finetune-from-model", base)
    assert load_checkpoint(tmp_path / "checkpoint_last.pt").vocabulary.languages == (
        load_checkpoint(base).vocabulary.languages
    )
    before = next(e for e in record(models[1], "valid")[::-1] if e["subset"] == "valid.en-fr")
    assert record(tmp_path, "valid")[-1]["loss"] == pytest.approx(before["loss"], abs=1e-4)


def test_one_command_trains_from_a_table_and_fine_tuning_adds_a_language_and_a_tag(work):
    numbers = meanings(40, 0)
    rows = (
        ("en", "de", "fr"),
        *([sentence(n, name) for name in ("en", "de", "fr")] for n in numbers),
    )
    Path("all.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    text = "--trainpref", "all.tsv", "--valid-size", 5, "--data-cache", "cache", "--max-update", 2
    seqtrain("train", *text, "--lang-pairs", "en-de,de-en", "--save-dir", "first")
    subsets = [entry["subset"] for entry in record("first", "valid")[-3:]]
    assert subsets == ["valid", "valid.en-de", "valid.de-en"]

    more = "--lang-pairs", "en-de,en-fr", "--corpus-tags", "<law>", "--save-dir", "second"
    seqtrain("train", *text, *more, "--finetune-from-model", "first/checkpoint_last.pt")
    before, after = (load_checkpoint(f"{name}/checkpoint_last.pt") for name in ("first", "second"))
    assert after.vocabulary.extends(before.vocabulary)
    assert after.vocabulary.source.symbols[-2:] == ["__fr__", "<law>"]
    assert after.vocabulary.languages.directions == (("en", "de"), ("de", "en"), ("en", "fr"))


def test_a_tag_chooses_the_domain_in_validation_and_in_decoding(work):
    """The same sources are German in one corpus and French in the other."""
    numbers = meanings(60, 0)
    for name, language in (("law", "de"), ("news", "fr")):
        write_text(Path(name), ("en", language), numbers)
        Path(f"{name}.{language}").rename(f"{name}.xx")
    job = "-s", "en", "-t", "xx", "--trainpref", "law", "news", "--validpref", "news", *JOB
    job += "--corpus-tags", "<law>", "<news>", "--source-tag", "<news>", "--data-cache", "cache"
    job += "--lr", 0.01, "--max-epoch", 8, "--validate-interval", 8, "--save-interval", 8
    seqtrain("train", *job, "--keep", "overlap")  # It validates on one of its training corpora.
    (data,) = (path.parent for path in Path("cache").glob("*/dict.en.txt"))
    model = "--path", "checkpoints/checkpoint_last.pt", "--cpu"
    loss = f"| loss {round(record('checkpoints', 'valid')[-1]['loss'], 3):g} "
    for tag, language in (("<law>", "de"), ("<news>", "fr")):
        words = *model, "--source-tag", tag
        lines = seqtrain("translate", *words, "-i", "law.en", "--max-len-b", 8).out.splitlines()
        assert share_in(language, lines) > 0.8
        assert (loss in seqtrain("validate", data, *words).out) == (tag == "<news>")
    refusal = seqtrain("translate", *model, "--source-tag", "<it>", status=2).err
    assert "no tag '<it>'" in refusal and "<law> <news>" in refusal


@pytest.mark.slow
def test_two_workers_compute_what_one_does(corpus, tmp_path):
    job = corpus, "--lang-pairs", PAIRS, *JOB, "--pack", "--decoder-langtok", "--dropout", 0.1
    job += "--max-epoch", 2
    seqtrain("train", *job, "--update-freq", 2, "--save-dir", tmp_path / "one")
    seqtrain_process("train", *job, "--distributed-world-size", 2, "--save-dir", tmp_path / "two")
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)
    one, two = ([e["loss"] for e in record(tmp_path / name, "valid")] for name in ("one", "two"))
    assert len(one) == 8 and two == pytest.approx(one, abs=1e-4)
