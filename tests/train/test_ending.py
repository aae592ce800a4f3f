"""What a run says at its start and at its end, on a terminal and in a pipe."""

import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import sacrebleu

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.cli.main import main
from seqtrain.train.validation import Validator
from tests.support.commands import ADAM, TINY_MODEL, record, seqtrain, seqtrain_process
from tests.support.corpora import write_corpus
from tests.train.jobs import contents

JOB = [*TINY_MODEL, "--cpu", "--precision", "fp32", "--max-tokens", 256, "--spm-vocab-size", 300]
JOB += ["--search-defaults", '{"max_len_b": 20}']  # So weak a model loops up to its limit.


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_corpus(folder, train=400, valid=30, test=30, lengths=(4, 9))
    return folder


def lines_of(path):
    return path.read_text().splitlines()


def flags_of(text, subsets=("train", "valid", "test")):
    named = (word for name in subsets for word in (f"--{name}pref", text / name))
    return [*named, "-s", "src", "-t", "tgt", *JOB]


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "a run"
    return run, seqtrain("train", *flags_of(text), "--max-update", 150, "--save-dir", run).out


def on_terminal(monkeypatch, *words):
    monkeypatch.setenv("COLUMNS", "80")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out := Terminal())
        patch.setattr(sys, "stderr", err := Terminal())
        assert main(["train", *map(str, words)]) == 0
    return out.getvalue(), err.getvalue()


def test_the_scores_are_sacrebleus_on_what_translate_writes(text, finished):
    run, out = finished
    valid, test = record(run, "result")[0]["scores"]
    sources, references = lines_of(text / "test.src"), lines_of(text / "test.tgt")
    words = "translate", "--path", run, "--no-guard", "-i", text / "test.src"
    translated = seqtrain(*words).out.splitlines()
    for key, lines in (("scores", translated), ("copy_scores", sources)):
        assert test[key] == {
            "bleu": pytest.approx(sacrebleu.corpus_bleu(lines, [references]).score),
            "chrf": pytest.approx(sacrebleu.corpus_chrf(lines, [references]).score),
        }
    best = max(entry["chrf"] for entry in record(run, "valid"))
    assert valid["scores"]["chrf"] == pytest.approx(best, abs=0.01)  # They are ranked as logged.
    assert re.search(rf"test src-tgt +30 +5 +{test['scores']['bleu']:.1f} ", out)
    assert load_checkpoint(run / "checkpoint_best.pt").parts["scores"] == [valid, test]
    shown = re.findall(r"Source: (.*)\n.*Model:  (.*)\n.*Wanted: (.*)", out)
    assert len(shown) == 3 and set(shown) <= set(zip(sources, translated, references, strict=True))
    assert not any(sample in json.dumps([valid, test]) for sample, *_ in shown)


def test_the_printed_commands_work(text, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text / "test.src", "input.src")
    for command in re.findall(r"\|   seqtrain (.*)", finished[1]):
        seqtrain(*shlex.split(command))
    assert len(Path("output.tgt").read_text().splitlines()) == 30
    assert Path("model/model.bin").exists()


def test_a_finished_job_shows_its_ending_again_and_changes_nothing(text, finished):
    run, before = finished[0], contents(finished[0])
    out = seqtrain("train", *flags_of(text), "--max-update", 150, "--save-dir", run).out
    assert "test src-tgt" in out and contents(run) == before


def test_the_advice_follows_the_validation_scores(text, tmp_path):
    flags = "--lr-scheduler", "fixed", "--lr", "0.003,0.003,9", "--validate-interval", 1
    out = seqtrain("train", *flags_of(text), *flags, "--max-epoch", 3, "--save-dir", tmp_path).out
    chrf = [entry["chrf"] for entry in record(tmp_path, "valid")]
    assert chrf[-1] < max(chrf) and "stopped improving" in out and "no better than a copy" in out
    assert record(tmp_path, "result")[0]["scores"][0]["scores"]["chrf"] == max(chrf)
    out = seqtrain("train", *flags_of(text), "--max-update", 2, "--save-dir", tmp_path / "2").out
    assert "more training would probably help" in out and "--max-update 4" in out


def test_a_small_dip_at_the_end_hides_no_rise(text, tmp_path, monkeypatch):
    scores = iter([10, 20, 30, 40, 39.9])
    monkeypatch.setattr(Validator, "_score_of", lambda *_: next(scores))
    job = "--max-update", 9, "--validate-interval-updates", 2, "--validate-interval", 99
    out = seqtrain("train", *flags_of(text, ["train", "valid"]), *job, "--save-dir", tmp_path).out
    assert next(scores, None) is None and "more training would probably help" in out


def test_a_fairseq_command_is_scored_only_on_a_test_set_that_it_names(text, tmp_path):
    for subsets, scored in ((["train", "valid"], 0), (["train", "valid", "test"], 2)):
        run = tmp_path / str(scored)
        seqtrain("train", *flags_of(text, subsets), *ADAM, "--max-update", 1, "--save-dir", run)
        assert len(record(run, "result")[0].get("scores", [])) == scored


@pytest.mark.slow
def test_workers_share_the_scoring_of_each_direction(text, tmp_path):
    flags = [word for word in flags_of(text) if word not in ("-s", "src", "-t", "tgt")]
    flags += ["--lang-pairs", "src-tgt,tgt-src", "--max-update", 2, "--save-dir", tmp_path]
    out = seqtrain_process("train", *flags, "--distributed-world-size", 2).out
    shared = record(tmp_path, "result")[0]["scores"]
    assert [(entry["subset"], entry["target_lang"], entry["pairs"]) for entry in shared] == [
        (subset, language, 30) for subset in ("valid", "test") for language in ("tgt", "src")
    ]
    assert "-s tgt -t src -i input.tgt" in out and not re.search("Source:.*__", out)
    sources, references = (lines_of(text / f"test.{side}") for side in ("tgt", "src"))
    copy = sacrebleu.corpus_chrf(sources, [references]).score
    assert shared[-1]["copy_scores"]["chrf"] == pytest.approx(copy)
    assert load_checkpoint(tmp_path / "checkpoint_best.pt").parts["scores"] == shared


def test_a_terminal_gets_a_few_lines_and_the_log_file_the_rest(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, extra in (("src", "\n"), ("tgt", "w1\n")):
        Path(f"t.{side}").write_text((text / f"train.{side}").read_text() + extra)
    flags = [*flags_of(text, ["valid"]), "--trainpref", "t", "--max-update", 30]
    out, err = on_terminal(monkeypatch, *flags, "--save-dir", "run")
    start = out.partition("Ctrl-C")[0]
    assert len(start.splitlines()) < 9 and "Left out: blank pairs (1); --keep blank" in start
    assert "30 updates" in start and "| INFO |" not in out
    assert max(map(len, out.splitlines())) <= 80
    assert "100%|" in err and "epoch 001:" not in err
    log = Path("run/train.log")
    assert "sample: t.src" in log.read_text() and "| valid | epoch" in log.read_text()
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("flags", [ADAM, ["--log-format", "simple"], ["--no-save"]])
def test_a_terminal_keeps_the_lines_that_scripts_parse(text, tmp_path, monkeypatch, flags):
    job = *flags_of(text, ["train", "valid"]), "--max-update", 1, "--save-dir", tmp_path
    assert "| INFO | valid | epoch 001" in on_terminal(monkeypatch, *job, *flags)[0]
    assert not (tmp_path / "train.log").exists()
