"""No output replaces an input, or a file of a run."""

import shutil
from pathlib import Path

import pytest

from tests.stored.test_version_1 import STORED
from tests.support.commands import TINY, seqtrain

TRAIN = f"train data {' '.join(TINY)} --max-tokens 99 --max-update 1 --save-dir new"
TEXT = "train --trainpref t -s en -t de --valid-size 1 --data-cache cache"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "data", "data")
    shutil.copytree(STORED / "run", "run")
    for name in ("run/checkpoint_best.pt", "run/checkpoint1.pt", "model.pt"):
        shutil.copy("run/checkpoint_last.pt", name)
    for name in ("t.en", "t.de", "t.tsv", "job.toml"):
        Path(name).write_text("# w1\n")
    Path("link.en").symlink_to("t.en")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "average --inputs run --num-epoch-checkpoints 1 --output run/checkpoint_last.pt",
        "average --inputs model.pt --output run/checkpoint_best.pt",
        "average --inputs model.pt --output run/checkpoint7.pt",
        "average --inputs model.pt --output ./model.pt",
        "translate --path run -i t.en -o run/checkpoint_best.pt",
        "translate --path model.pt -i t.en -o run/config.toml",
        "translate --path model.pt -i t.en -o link.en",
        "translate --path run:model.pt -i t.en -o model.pt",
        "translate --path run -i t.en --glossary t.tsv -o t.tsv",
        "translate --path run -i t.en --log-file t.en",
        "translate --path run -i t.en -o out --log-file out",
        "generate data --path run --log-file data/dict.src.txt",
        "validate data --path run --metrics-file run/config.toml",
        "export --path run --format fairseq --overwrite --output run/checkpoint1.pt",
        "export --path run/checkpoint1.pt --format hf --overwrite --output run",
        "compare run run --json run/metrics.jsonl",
        "check --across cpu,resume --trainpref t -s en -t de --markdown t.en",
        f"{TEXT} --json t.de",
        "train --trainpref en=t.en de=t.de -s en -t de --json t.de",
        f"{TEXT} --validpref t.tsv,t --no-save --junit-xml t.tsv".replace("--valid-size 1", ""),
        f"{TRAIN} --config job.toml --markdown job.toml",
        f"{TRAIN} --golden run/metrics.jsonl --metrics-file run/metrics.jsonl",
        f"{TRAIN} --metrics-file run/metrics.jsonl",
        f"{TRAIN} --json new/checkpoint_last.pt",
        f"{TRAIN} --finetune-from-model model.pt --log-file model.pt",
        f"{TRAIN} --metrics-file data/train.src-tgt.src.bin",
    ],
)
def test_s60_the_command_is_refused_and_changes_nothing(command):
    before = files()
    error = seqtrain(*command.split(), status=2).err
    assert ("would replace" in error or "name one file" in error) and files() == before


@pytest.mark.parametrize(
    "command",
    [
        "translate --path run -i t.en -o run/test.hyp --max-len-b 2",
        "average --inputs run --num-epoch-checkpoints 1 --output run/average.pt",
        "average --inputs model.pt --output averaged/checkpoint_best.pt",
        f"{TRAIN} --metrics-file new/metrics.jsonl --json new/report.json --log-file new/log",
    ],
)
def test_s60_a_command_may_replace_its_own_earlier_output(command):
    for _ in range(2):
        seqtrain(*command.split())
