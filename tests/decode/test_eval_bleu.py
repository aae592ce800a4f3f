"""--eval-bleu, and its agreement with the other ways to a BLEU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import sacrebleu
import torch

from seqtrain.backends.base import SingleProcess
from seqtrain.backends.native import native_backend
from seqtrain.checkpoint.restore import load_model
from seqtrain.config.data import BatchOptions, DataOptions
from seqtrain.config.devices import DistributedOptions
from seqtrain.config.search import EvalBleuOptions
from seqtrain.data.directory import DataDirectory
from seqtrain.decode.eval_bleu import BleuValidator
from tests.support.commands import TINY, record, seqtrain, seqtrain_process
from tests.support.corpora import make_data
from tests.support.decoding import texts

SEARCH = ["--beam", 3, "--max-len-b", 14, "--lenpen", 0.6]
EVAL_BLEU = ["--eval-bleu", "--eval-bleu-args", '{"beam": 3, "max_len_b": 14, "lenpen": 0.6}']
BY_BLEU = ["--best-checkpoint-metric", "bleu", "--maximize-best-checkpoint-metric"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    return make_data(folder, "--spm-vocab-size", "26", task="copy", lengths=(3, 6), valid=21)


def training(data, save_dir, *flags):
    return ["train", data, *TINY, "--cpu", "--dropout", 0, "--save-dir", save_dir, *flags]


@pytest.fixture(scope="module")
def trained(pieces, tmp_path_factory):
    """The save directory and the log of a run that is far from perfect and far from nothing."""
    run = tmp_path_factory.mktemp("run")
    schedule = [
        "--batch-size",
        16,
        "--max-epoch",
        12,
        "--validate-interval",
        4,
        "--save-interval",
        4,
    ]
    flags = [*schedule, *EVAL_BLEU, *BY_BLEU, "--eval-bleu-print-samples"]
    return run, seqtrain(*training(pieces, run, *flags)).out


def signed_bleu(output):
    return re.findall(r"(BLEU\|\S+) = (\d+\.\d\d)", output)[-1]


def test_validation_generation_and_sacrebleu_agree(pieces, trained):
    run, log = trained
    model, text = ["--path", run / "checkpoint_last.pt", "--cpu", *SEARCH], pieces.parent
    generated = seqtrain("generate", pieces, *model, "--gen-subset", "valid", "--quiet").out
    translated = seqtrain("translate", *model, "--no-guard", "--input", text / "valid.src").out
    scored = seqtrain("score", "--ref", text / "valid.tgt", stdin=translated.encode()).out

    metric, references = sacrebleu.BLEU(), (text / "valid.tgt").read_text().splitlines()
    expected = metric.corpus_score(translated.splitlines(), [references]).score
    assert 5 < expected < 99
    assert record(run, "valid")[-1]["bleu"] == pytest.approx(expected, abs=0.005)
    signed = (f"BLEU|{metric.get_signature()}", f"{expected:.2f}")
    assert signed_bleu(log) == signed_bleu(generated) == signed_bleu(scored) == signed
    for output in (log, generated):
        assert "subwords joined, text detokenized" in output and "chrF2|" in output
    assert "example hypothesis: w" in log


def test_the_best_checkpoint_has_the_best_bleu(pieces, trained):
    run, _ = trained
    flags = ["--path", run / "checkpoint_best.pt", "--cpu", *SEARCH, "--gen-subset", "valid"]
    best = max(entry["bleu"] for entry in record(run, "valid"))
    assert float(signed_bleu(seqtrain("generate", pieces, *flags).out)[1]) == pytest.approx(
        best, abs=0.005
    )


def revalidation(pieces, trained, save_dir, *flags):
    start = ["--finetune-from-model", trained[0] / "checkpoint_last.pt"]
    return training(pieces, save_dir, *start, "--lr", 1e-12, "--max-update", 1, *EVAL_BLEU, *flags)


@pytest.mark.parametrize("batches", ["--pack --max-tokens 64", "--input-shapes 8x8 2x32"])
def test_the_batching_mode_changes_no_bleu(pieces, trained, tmp_path, batches):
    seqtrain(*revalidation(pieces, trained, tmp_path, *batches.split()))
    assert record(tmp_path, "valid")[-1]["bleu"] == record(trained[0], "valid")[-1]["bleu"]


@pytest.mark.slow
def test_two_workers_share_the_translating(pieces, trained, tmp_path):
    flags = ["--batch-size", 8, "--distributed-world-size", 2]
    seqtrain_process(*revalidation(pieces, trained, tmp_path, *flags))
    assert record(tmp_path, "valid")[-1]["bleu"] == record(trained[0], "valid")[-1]["bleu"]


def test_any_score_chooses_checkpoints_and_gates_the_run(pieces, trained, tmp_path):
    start = ["--finetune-from-model", trained[0] / "checkpoint_last.pt", "--batch-size", 16]
    flags = [*start, "--lr", 0.02, "--max-update", 4, "--save-interval-updates", 1, *EVAL_BLEU]
    flags += ["--best-checkpoint-metric", "ter", "--keep-best-checkpoints", 1]
    gates = ["--target-at-least", "chrf++=1", "chrf=100", "--target-at-most", "ter=1", "ppl=1e3"]
    done = seqtrain(*training(pieces, tmp_path, *flags, *gates), status=3)
    assert re.findall(r"gate (\S+ \S+) (\w+):", done.out) == [
        ("--target-at-least chrf++", "passed"),
        ("--target-at-least chrf", "FAILED"),
        ("--target-at-most ter", "FAILED"),
        ("--target-at-most ppl", "passed"),
    ]
    validations = record(tmp_path, "valid")
    best = min(validations, key=lambda entry: entry["ter"])
    assert best["ter"] < max(entry["ter"] for entry in validations)
    (kept,) = tmp_path.glob(f"checkpoint.best_ter_{best['ter']:.2f}*.pt")
    assert f"| best_ter {round(best['ter'], 2):g}" in done.out

    model = ["--path", kept, "--cpu", *SEARCH, "--gen-subset", "valid"]
    out = seqtrain("generate", pieces, *model, "--add-metrics", "ter", "chrf++").out
    hypotheses, references = texts(out), (pieces.parent / "valid.tgt").read_text().splitlines()
    for name, metric in (("ter", sacrebleu.TER()), ("chrf++", sacrebleu.CHRF(word_order=2))):
        result = metric.corpus_score(hypotheses, [references])
        assert result.score in [entry[name] for entry in validations]
        assert result.format(width=2, signature=str(metric.get_signature())) in out


class Threads(SingleProcess):
    """A group of workers in one process, which keeps what each has sent."""

    def __init__(self, rank, sent, barrier):
        super().__init__()
        self.rank, self.size, self._sent, self._barrier = rank, len(sent), sent, barrier

    def gather(self, value):
        self._sent[self.rank] = json.dumps(value)
        self._barrier.wait(60)
        return list(map(json.loads, self._sent))


@pytest.mark.parametrize(
    ("name", "batch_size", "idle"), [("cpu", 4, 0), ("cpu", 16, 1), ("spmd", 4, 0)]
)
def test_workers_send_a_few_numbers_and_no_text(pieces, trained, name, batch_size, idle):
    dataset = DataDirectory(DataOptions(data=str(pieces))).subset("valid")
    options = EvalBleuOptions(eval_bleu=True, eval_bleu_args=json.loads(EVAL_BLEU[-1]))
    models = [load_model(trained[0] / "checkpoint_last.pt").model for _ in range(3)]
    sent, barrier = [None] * 3, Barrier(3)

    def score(rank):
        backend = native_backend(torch.device("cpu"), SingleProcess(), DistributedOptions())
        backend.name, backend.group = name, Threads(rank, sent, barrier)
        validator = BleuValidator(options, models[rank].vocabulary.in_default_direction())
        return validator.score(models[rank], backend, dataset, BatchOptions(batch_size=batch_size))

    alone = record(trained[0], "valid")[-1]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(score, range(3)))
    assert found == [{"bleu": alone["bleu"], "chrf": alone["chrf"]}] * 3
    assert max(map(len, sent)) < 250 and sent.count("null") == idle
    # Under SPMD, every host has translated every sentence.
    assert len(set(sent)) == (1 if name == "spmd" else 3)


def test_fairseqs_flags_join_subwords_and_detokenize(tmp_path):
    for language in ("en", "de"):
        (tmp_path / f"text.{language}").write_text("Hal@@ lo , sag@@ te er &quot; laut &quot; .\n")
    prefixes = ["--trainpref", tmp_path / "text", "--validpref", tmp_path / "text"]
    seqtrain("preprocess", "-s", "en", "-t", "de", *prefixes, "--destdir", tmp_path / "bin")
    flags = ["--batch-size", 1, "--max-update", 1, "--no-save", *EVAL_BLEU, "--eval-tokenized-bleu"]
    flags += ["--eval-bleu-print-samples", "--eval-bleu-remove-bpe", "--eval-bleu-detok", "moses"]
    log = seqtrain(*training(tmp_path / "bin", tmp_path / "run", *flags)).out
    assert 'example reference: Hallo, sagte er "laut".' in log and "tok:none" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eval-bleu", "--eval-bleu-args", json.dumps({"baem": 2})], "baem"),
        (["--eval-bleu", "--eval-bleu-args", json.dumps({"beam": "wide"})], "whole number"),
        (["--eval-bleu", "--eval-bleu-detok-args", json.dumps({"lang": "de"})], "'lang'"),
        (["--eval-bleu-remove-bpe"], "needs --eval-bleu"),
        (["--add-metrics", "ter"], "needs --eval-bleu"),
        (["--target-at-least", "chrf=50"], "--target-at-least chrf needs --eval-bleu"),
        (["--target-at-least", "comet=1"], "Choose among loss"),
        (["--target-at-least", "chrf"], "NAME=X"),
        (["--eval-bleu", "--target-at-least", "ter=50"], "Use --target-at-most"),
        (["--eval-bleu", "--best-checkpoint-metric", "chrf++"], "Add --maximize"),
        (["--eval-bleu", "--best-checkpoint-metric", "ter", BY_BLEU[-1]], "Leave out --maximize"),
    ],
)
def test_bad_flags_stop_the_run_before_it_trains(data, tmp_path, flags, message):
    words = training(data, tmp_path, "--batch-size", 8, "--max-update", 1, *flags)
    assert message in seqtrain(*words, status=2).err
    assert not list(tmp_path.glob("*.pt"))
