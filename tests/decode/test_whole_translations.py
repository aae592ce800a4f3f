"""All of a translation arrives, or the command says where it may not have."""

import itertools
import json
import os
import re
import subprocess
import sys
from statistics import fmean

import numpy as np
import pytest

import seqtrain as package
from seqtrain.checkpoint.restore import load_model
from seqtrain.config.search import SearchOptions
from seqtrain.decode.length_limits import with_limit_above
from tests.stored.test_version_1 import CHECKPOINT as RELEASED
from tests.support.commands import TINY, child_environment, seqtrain
from tests.support.decoding import as_input, texts

LONG = " ".join(f"s{n}" for n in range(100)), " ".join(f"t{n}" for n in range(230))
SENTENCES = {
    "A dog runs.": "Ein Hund rennt.",
    "Who sings?": "Wer singt?",
    "Dr. Smith is here!": "Dr. Smith ist da!",
    "It rains.": "Es regnet.",
}
PARAGRAPH, JOINED = " ".join(SENTENCES), " ".join(SENTENCES.values())


def train(folder, pairs, updates, *flags):
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"text.{language}").write_bytes(as_input(lines))
    subsets = [word for name in ("train", "valid") for word in (f"--{name}pref", folder / "text")]
    seqtrain("preprocess", "-s", "en", "-t", "de", *subsets, "--destdir", folder / "bin", *flags)
    job = ["--cpu", "--dropout", 0, "--lr", 0.01, "--max-tokens", 2048, "--max-update", updates]
    rarely = ["--validate-interval", 1000, "--save-interval", 1000]
    seqtrain("train", folder / "bin", *TINY, *job, *rarely, "--save-dir", folder)
    return folder / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It knows five sentences by heart."""
    return train(tmp_path_factory.mktemp("by_heart"), [*SENTENCES.items(), LONG], 120)


def translate(checkpoint, lines, *flags):
    return seqtrain("translate", "--path", checkpoint, "--cpu", *flags, stdin=as_input(lines))


def export(checkpoint, kind, output):
    """Return the log."""
    done = seqtrain("export", "--path", checkpoint, "--format", kind, "--output", output)
    return done.out + done.err


def fine_tune(model, folder, pairs, *flags):
    """Make one update that changes nothing, and return the log."""
    (folder / "new.tsv").write_bytes(as_input(map("\t".join, pairs)))
    text = "--trainpref", folder / "new.tsv", "--validpref", model.with_name("text")
    text += "--columns", 1, 2, "--keep", "overlap"
    job = "--cpu", "--max-update", 1, "--recipe", "finetune", "--lr", 1e-9, "--max-tokens", 2048
    places = "--save-dir", folder / "run", "--data-cache", folder / "cache"
    return seqtrain("train", "--finetune-from-model", model, *text, *job, *places, *flags).out


def test_the_length_limit_allows_for_the_source(model):
    done = translate(model, [LONG[0]], "--beam", 1)
    assert done.out == f"{LONG[1]}\n" and "WARNING" not in done.err
    assert package.load(model, cpu=True, beam=1).translate([LONG[0]]) == [LONG[1]]


def test_a_translation_that_meets_the_limit_is_counted_and_marked(model):
    lines = ["It rains.", LONG[0], f"Who sings? {LONG[0].capitalize()}"]
    done = translate(model, lines, "--beam", 1, "--max-len-b", 9, "--output-format", "jsonl")
    found = [json.loads(line) for line in done.out.splitlines()]
    assert [line["reached_limit"] for line in found] == [False, True, True]
    assert found[1]["text"].split() == LONG[1].split()[:9]
    assert "2 translation(s) reached the length limit" in done.err
    assert "(standard input, line 2; standard input, line 3)" in done.err


def test_fairseqs_commands_keep_its_limit_and_count_too(model, tmp_path):
    flags = [model.with_name("bin"), "--path", model, "--cpu", "--beam", 1]
    generated = seqtrain("generate", *flags, "--gen-subset", "valid").out
    assert len(texts(generated)[4].split()) == 200
    assert "1 translation(s) reached the length limit" in generated
    assert "text.en, line 5" in generated
    typed = seqtrain("interactive", *flags, stdin=as_input([PARAGRAPH, LONG[0], "A cat"]))
    assert texts(typed.out)[0] != JOINED and len(texts(typed.out)[1].split()) == 200
    assert "reached the length limit" in typed.err and "1 source token(s) are unknown" in typed.err

    job = [*TINY, "--cpu", "--max-tokens", 2048, "--max-update", 1, "--lr", 1e-9, "--no-save"]
    job += ["--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 9}']
    log = seqtrain("train", flags[0], *job, "--finetune-from-model", model, "--save-dir", tmp_path)
    assert "valid: 1 translation(s) reached the length limit" in log.out


def test_unknown_tokens_are_counted_at_once_and_in_the_end(model):
    lines = ["It rains.", "A dog runs. 🐕", *["Москва Москва"] * 6]
    said = translate(
        model, lines, "--no-guard", "--buffer-size", 2, "--max-len-b", 9
    ).err.splitlines()
    first, total = (line for line in said if "unknown" in line)
    assert "1 source token(s)" in first and first.endswith("(standard input, line 2)")
    assert "13 source token(s)" in total and total.endswith("line 6; ...)")


def test_a_model_of_single_sentences_gets_them_one_by_one(model):
    done = translate(model, [PARAGRAPH, "", "It rains."])
    assert done.out.splitlines() == [JOINED, "", "Es regnet."] and "WARNING" not in done.err
    assert package.load(model, cpu=True).translate([f"{PARAGRAPH}\n"]) == [JOINED]
    whole = translate(model, [PARAGRAPH], "--no-split-sentences")
    assert whole.out != f"{JOINED}\n"
    unsplit = package.load(model, cpu=True, split_sentences=False).translate([PARAGRAPH])
    assert unsplit == whole.out.splitlines()


def test_the_position_limit_applies_to_each_sentence(model):
    limit = ["--max-source-positions", 5]
    assert translate(model, [PARAGRAPH], *limit).out == f"{JOINED}\n"
    skipping = [*limit, "--skip-invalid-size-inputs-valid-test"]
    done = translate(model, ["It rains. A dog A dog runs."], *skipping)
    assert done.out == "\n" and "line 1" in done.err


def test_the_n_best_of_a_line_are_the_best_combinations(model):
    translator = package.load(model, cpu=True, nbest=4, max_len_b=6)
    sentences = list(SENTENCES)[:3]
    *each, line = translator.nbest([*sentences, " ".join(sentences)])
    combinations = sorted(itertools.product(*each), key=lambda c: -fmean(t.score for t in c))[:4]
    assert [t.text for t in line] == [" ".join(t.text for t in c) for c in combinations]
    expected = [fmean(t.score for t in c) for c in combinations]
    assert [t.score for t in line] == pytest.approx(expected, abs=1e-4)


def test_each_sample_of_a_sentence_is_used_once(model):
    options = {"sampling": True, "beam": 4, "nbest": 4, "temperature": 3, "max_len_b": 4}
    translator = package.load(model, cpu=True, **options)
    first, second, line = (
        next(translator.nbest([text]))
        for text in ("It rains.", "Who sings?", "It rains. Who sings?")
    )
    assert [t.text for t in line] == [
        f"{a.text} {b.text}" for a, b in zip(first, second, strict=True)
    ]


def test_a_model_of_paragraphs_gets_whole_lines(tmp_path):
    paragraphs = train(tmp_path, [(PARAGRAPH, JOINED)], 1, "--spm-vocab-size", 40)
    usual, whole, split = (
        translate(paragraphs, [PARAGRAPH], "--max-len-b", 3, *flags)
        for flags in ([], ["--no-split-sentences"], ["--split-sentences"])
    )
    assert usual.out == whole.out != split.out
    folder = tmp_path / "hf"
    assert "must split" not in export(paragraphs, "hf", folder)
    assert json.loads((folder / "usage.json").read_text())["split_sentences"] is False
    assert translate(folder, [PARAGRAPH], "--max-len-b", 3).out == whole.out
    export(paragraphs, "fairseq", tmp_path / "theirs.pt")
    assert (
        translate(tmp_path / "theirs.pt", [PARAGRAPH], tmp_path / "bin", "--max-len-b", 3).out
        == whole.out
    )


def test_s77_a_checkpoint_that_does_not_tell_gets_sentences():
    lines = ["w1 w2", "w1 w2 . W3 w4"]
    usual, whole = (translate(RELEASED, lines, *flags) for flags in ([], ["--no-split-sentences"]))
    apart = translate(RELEASED, ["w1 w2 .", "W3 w4"]).out.splitlines()
    assert usual.out != whole.out and usual.out.splitlines()[1] == " ".join(apart)


@pytest.mark.parametrize("kind", ["hf", "ctranslate2", "fairseq"])
def test_s77_an_export_says_that_its_caller_must_split(model, tmp_path, kind):
    assert "the caller must split" in export(model, kind, tmp_path / kind)
    if kind != "fairseq":
        usage = json.loads((tmp_path / kind / "usage.json").read_text())
        assert usage["split_sentences"] is True and "must split" in usage["note"]
    if kind == "hf":
        assert translate(tmp_path / kind, [PARAGRAPH]).out == f"{JOINED}\n"
        (tmp_path / "hf/usage.json").write_text('{"training_text": {"longest_target": "x"}}')
        assert "usage.json" in seqtrain("translate", "--path", tmp_path / kind, status=2).err


def test_s77_some_lines_of_two_sentences_make_no_model_of_paragraphs(model, tmp_path):
    singles = [(f"A dog s{n} runs.", f"Ein Hund t{n} rennt.") for n in range(7)]
    fine_tune(model, tmp_path, [*singles, ("Who sings? It rains.", "Wer singt? Es regnet.")])
    assert translate(tmp_path / "run/checkpoint_last.pt", [PARAGRAPH]).out == f"{JOINED}\n"


def test_s77_an_untouched_model_keeps_the_facts_of_its_own_text(model, tmp_path):
    fine_tune(model, tmp_path, [(PARAGRAPH, JOINED)], "--lr", 1, "--warmup-updates", 0)
    assert translate(tmp_path / "run/checkpoint_best.pt", [PARAGRAPH]).out == f"{JOINED}\n"
    assert not load_model(tmp_path / "run/checkpoint_last.pt").text_profile.needs_splitting()


def test_s79_exports_leave_room_for_long_targets(model, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    export(model, "hf", tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    theirs = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    (ids,) = theirs.generate(**tokenizer([LONG[0]], return_tensors="pt"))
    assert tokenizer.decode(ids, skip_special_tokens=True) == LONG[1]
    assert translate(tmp_path / "hf", [LONG[0]], "--beam", 1).out == f"{LONG[1]}\n"
    assert "max_decoding_length=460" in export(model, "ctranslate2", tmp_path / "ct2")


def test_s79_translate_leaves_room_for_long_targets_of_short_sources(model, tmp_path):
    fine_tune(model, tmp_path, [("s1", LONG[1])])
    never_ending = "--beam", 1, "--sampling", "--temperature", 1e6, "--min-len", 200, "--seed", 2
    done = translate(tmp_path / "run/checkpoint_last.pt", ["s1"] * 4, *never_ending)
    assert max(len(line.split()) for line in done.out.splitlines()) > 230


def test_s79_bleu_validation_is_cut_only_as_fairseq_s_or_if_asked(model, tmp_path):
    def bleu(log):
        return float(re.findall(r"\| bleu ([\d.]+)", log)[-1])

    greedy = "--eval-bleu", "--eval-bleu-args", '{"beam": 1}'
    assert bleu(fine_tune(model, tmp_path, [("s1", "t1")], *greedy)) == 100
    again = "--config", tmp_path / "run/config.toml", "--no-save", "--save-dir"
    assert bleu(seqtrain("train", *again, tmp_path / "a").out) == 100
    limited = "--eval-bleu-args", '{"beam": 1, "max_len_b": 200}'
    cut = bleu(seqtrain("train", *again, tmp_path / "b", *limited).out)
    job = [*TINY, "--cpu", "--max-tokens", 2048, "--max-update", 1, "--lr", 1e-9, "--no-save"]
    job += ["--finetune-from-model", model, "--save-dir", tmp_path / "c"]
    assert bleu(seqtrain("train", model.with_name("bin"), *job, *greedy).out) == cut < 100


def test_s79_a_fitted_limit_holds_every_reference_and_is_far_below_fairseq_s():
    rng = np.random.default_rng(1)
    sources = rng.integers(3, 60, 500)
    targets = (sources * rng.uniform(0.7, 1.4, 500)).astype(int)
    search = with_limit_above(SearchOptions(), sources, targets)
    limits = np.array([search.longest_translation(length, 1024) for length in sources])
    assert (limits > targets).all() and limits.mean() < 2 * targets.mean()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs ulimit")
@pytest.mark.parametrize("command", ["translate", "score"])
def test_unbuffered_output_that_is_cut_short_is_an_error(model, tmp_path, command):
    (tmp_path / "in").write_bytes(as_input(["A dog runs."] * 400))
    words = {
        "translate": ["--path", model, "--cpu", "--beam", "1", "--no-c-kernels"],
        "score": ["--ref", "in", "--sentence-bleu"],
    }[command]
    script = 'ulimit -f 4; "$0" -m seqtrain "$@" <in >out'
    done = subprocess.run(
        ["sh", "-c", script, sys.executable, command, *words],
        env=child_environment(PYTHONUNBUFFERED="1"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 4 and "standard output: cannot be written" in done.stderr
