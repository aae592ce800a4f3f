"""From one checkpoint and without dropout, our updates follow fairseq's printed figures."""

import json
import math
import os
import re

import pytest

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.io.archive import read_archive
from tests.support.commands import seqtrain
from tests.support.fairseq import fairseq_commands, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

UPDATES = 50
COMMON = """--arch transformer --dropout 0 --cpu --num-workers 0 --no-epoch-checkpoints
    --encoder-embed-dim 16 --encoder-ffn-embed-dim 24 --encoder-attention-heads 2
    --decoder-attention-heads 2 --encoder-layers 1 --decoder-layers 1
    --log-format json --log-interval 1"""
SMOOTHED = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"

# name: (the update at which we take over with all of the state, or 0 for weights alone; flags)
CASES = {
    "adam inverse_sqrt": (
        0,
        f"""--optimizer adam --adam-betas (0.9,0.98) --lr 0.004 --weight-decay 0.01 {SMOOTHED}
        --lr-scheduler inverse_sqrt --warmup-updates 10 --share-all-embeddings --max-tokens 100""",
    ),
    "adam inverse_sqrt mid-epoch": (
        11,
        f"""--optimizer adam --lr 0.003 --adam-eps 1e-6 --clip-norm 0.8 {SMOOTHED} {PRE_NORM}
        --lr-scheduler inverse_sqrt --warmup-updates 20 --warmup-init-lr 1e-4 --update-freq 2
        --encoder-layers 2 --share-decoder-input-output-embed --batch-size 12 --seed 5
        --save-interval-updates 11""",
    ),
    "adam cosine": (
        3,
        f"""--optimizer adam --lr 0.004 --lr-scheduler cosine --warmup-updates 6 --min-lr 1e-4
        --lr-period-updates 10 --t-mult 2 --lr-shrink 0.7 --sentence-avg {SMOOTHED}
        --decoder-embed-dim 12 --decoder-ffn-embed-dim 20 --decoder-attention-heads 3
        --activation-fn gelu --max-tokens 120""",
    ),
    "adam plateau": (
        26,
        """--optimizer adam --lr 0.003 --lr-scheduler reduce_lr_on_plateau --lr-shrink 0.5
        --lr-threshold 0.05 --lr-patience 1 --warmup-updates 4 --batch-size 32
        --activation-fn gelu --no-scale-embedding""",
    ),
    "sgd fixed": (
        0,
        """--optimizer sgd --momentum 0.8 --weight-decay 0.001 --lr 0.1,0.05,0.08 --warmup-updates 5
        --force-anneal 5 --lr-shrink 0.5 --update-freq 1,3,2 --clip-norm 0.5 --batch-size 16
        --encoder-learned-pos --decoder-learned-pos --activation-fn tanh""",
    ),
    "sgd cosine": (
        0,
        """--optimizer sgd --lr 0.02 --lr-scheduler cosine --warmup-updates 8 --sentence-avg
        --warmup-init-lr 0.001 --max-tokens 150 --batch-size 20 --required-batch-size-multiple 1
        --no-token-positional-embeddings --activation-fn gelu_accurate""",
    ),
    "nag polynomial_decay": (
        7,
        f"""--optimizer nag --momentum 0.9 --weight-decay 0.01 --lr 0.05 {SMOOTHED}
        --lr-scheduler polynomial_decay --warmup-updates 10 --total-num-update 50 --power 2
        --end-learning-rate 0.002 --layernorm-embedding --decoder-normalize-before
        --decoder-layers 2 --max-tokens 100 --activation-fn gelu""",
    ),
    "nag fixed": (
        0,
        """--optimizer nag --lr 0.01 --force-anneal 3 --clip-norm 0.1 --max-tokens 100
        --left-pad-target --activation-fn gelu_fast""",
    ),
    "adagrad plateau": (
        0,
        f"""--optimizer adagrad --lr 0.01 --weight-decay 0.001 --lr-scheduler reduce_lr_on_plateau
        --lr-threshold 0.04 --lr-shrink 0.6 --batch-size 32 {PRE_NORM} --activation-fn gelu""",
    ),
    "adafactor inverse_sqrt": (
        5,
        f"""--optimizer adafactor --lr 0.005 --lr-scheduler inverse_sqrt --warmup-updates 8
        --beta1 0.9 --weight-decay 0.01 --clip-threshold 0.8 --decay-rate -0.7 {SMOOTHED}
        --max-tokens 100 --share-all-embeddings --activation-fn gelu""",
    ),
    "adafactor polynomial_decay": (
        0,
        """--optimizer adafactor --lr 0.004 --lr-scheduler polynomial_decay
        --total-num-update 60 --max-tokens 100 --activation-fn linear --checkpoint-activations""",
    ),
    "adafactor relative step": (
        0,
        "--optimizer adafactor --relative-step --max-tokens 100 --activation-fn gelu",
    ),
    "adafactor relative to the parameter": (
        4,
        """--optimizer adafactor --relative-step --scale-parameter --adafactor-eps (1e-6,0.1)
        --weight-decay 0.1 --max-tokens 100 --activation-fn gelu""",
    ),
    "adam tri_stage": (
        4,
        f"""--optimizer adam --lr 0.004 --lr-scheduler tri_stage --warmup-steps 10 --hold-steps 8
        --decay-steps 25 --init-lr-scale 0.1 --final-lr-scale 0.05 --max-tokens 100 {SMOOTHED}
        --report-accuracy --ignore-prefix-size 1 --activation-fn gelu""",
    ),
    "sgd triangular": (
        0,
        """--optimizer sgd --lr 0.05 --lr-scheduler triangular --max-lr 0.2 --lr-period-updates 15
        --lr-shrink 0.7 --shrink-min --max-tokens 100 --activation-fn gelu""",
    ),
    "sgd step": (
        0,
        """--optimizer sgd --lr 0.2 --lr-scheduler step --warmup-updates 5 --warmup-init-lr 0.01
        --lr-deacy-period 9 --lr-decay 0.6 --min-lr 0.04 --max-tokens 100 --activation-fn gelu""",
    ),
    "sgd manual": (
        0,
        """--optimizer sgd --lr 0.1 --lr-scheduler manual --epoch2lr {"1":0.2,"2-3":0.1,"5":0.15}
        --batch-size 32 --activation-fn gelu""",
    ),
}

# Whole jobs. Seven updates an epoch.
STOPPING = {
    "patience": "--lr 0.01,0.01,0 --patience 2 --keep-last-epochs 2",
    "lowest rate": "--lr 0.01 --force-anneal 2 --stop-min-lr 5e-5 --keep-best-checkpoints 2",
    "last epoch": """--lr 0.01 --max-epoch 3 --validate-interval 3 --save-interval 3
        --validate-interval-updates 4 --no-last-checkpoints --best-checkpoint-metric ppl""",
    "last update": """--lr 0.01 --max-update 20 --save-interval-updates 3 --no-epoch-checkpoints
        --keep-interval-updates 2 --keep-interval-updates-pattern 4 --validate-after-updates 5""",
    "time": "--lr 0.01 --stop-time-hours 1e-9 --disable-validation",
}


def whole_job(data, name, folder, who):
    flags = COMMON.replace("--no-epoch-checkpoints", "--optimizer adam --batch-size 32")
    start = folder / "sgd cosine/start/checkpoint_last.pt"
    words = [data, *flags.split(), *STOPPING[name].split(), "--no-token-positional-embeddings"]
    words += ["--activation-fn", "gelu_accurate"]
    return [*map(str, [*words, "--finetune-from-model", start, "--save-dir", folder / name / who])]


def command_line(data, name, save_dir, updates):
    words = [data, *COMMON.split(), *CASES[name][1].split()]
    return [*map(str, words), "--max-update", str(updates), "--save-dir", str(save_dir)]


def continuation(data, name, folder, who):
    takeover = CASES[name][0]
    flag = "--restore-file" if takeover else "--finetune-from-model"
    words = command_line(data, name, folder / name / who, takeover + UPDATES)
    return [*words, flag, str(folder / name / "start/checkpoint_last.pt")]


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    command_lines = []
    for name, (takeover, _) in CASES.items():
        start = command_line(data, name, folder / name / "start", takeover or 1)
        log = ["--log-file", str(folder / f"{name}.log"), "--no-save"]
        command_lines += [start, [*continuation(data, name, folder, "fairseq"), *log]]
    for name in STOPPING:
        log = ["--log-file", str(folder / f"{name}.log")]
        command_lines.append([*whole_job(data, name, folder, "fairseq"), *log])
    fairseq_commands([os.devnull, "train", *words] for words in command_lines)
    return folder


def logged(text, tag):
    """The figures of each JSON line with this tag, by update."""
    found = re.findall(rf'^(?:.*\| {tag} \| )?(\{{".*\}})$', text, re.MULTILINE)
    prefix = "" if tag == "train_inner" else f"{tag}_"
    return {
        int(line[f"{prefix}num_updates"]): {
            k.removeprefix(prefix): float(v) for k, v in line.items()
        }
        for line in map(json.loads, found)
        if f"{prefix}num_updates" in line
    }


def last_digit(key, value):
    """Six significant digits are printed, after rounding all but the rate."""
    sixth = 10 ** (math.floor(math.log10(value)) - 5) if value else 0
    return max(sixth, {"lr": 0, "wpb": 0.1, "bsz": 0.1}.get(key, 0.001))


@pytest.mark.parametrize("name", CASES)
def test_fifty_updates_follow_fairseq(data, runs, name):
    ours = seqtrain("train", *continuation(data, name, runs, "ours"), "--no-save").out
    theirs = (runs / f"{name}.log").read_text()
    first = CASES[name][0] + 1
    assert list(logged(theirs, "train_inner")) == list(range(first, first + UPDATES))
    for tag, keys in (
        ("train_inner", ["epoch", "wpb", "bsz", "lr", "loss", "nll_loss", "gnorm", "accuracy"]),
        ("valid", ["epoch", "loss", "nll_loss", "best_loss", "accuracy"]),
    ):
        found, expected = logged(ours, tag), logged(theirs, tag)
        assert list(found) == list(expected) and len(expected) > 2
        for update, figures in expected.items():
            if "--relative-step" in CASES[name][1] and "lr" in figures:
                figures["lr"] = 0.01  # fairseq logs --lr, which it does not use
            for key in (key for key in keys if key in figures):
                close = pytest.approx(figures[key], abs=1.01 * last_digit(key, figures[key]))
                assert found[update][key] == close, f"{tag} {key} at update {update}"


@pytest.mark.parametrize("name", STOPPING)
def test_a_job_validates_saves_and_stops_when_fairseq_does(data, runs, name):
    ours = seqtrain("train", *whole_job(data, name, runs, "ours")).out
    theirs = (runs / f"{name}.log").read_text()
    for tag in ("train_inner", "train", "valid"):
        assert list(logged(ours, tag)) == list(logged(theirs, tag)), tag

    def saved(who):
        # After a score comes a random digit there, and the update here.
        paths = (runs / name / who).glob("*.pt")
        return sorted(
            (re.sub(r"(\.\d{3})\d+", r"\1", path.name), load_checkpoint(path).progress.num_updates)
            for path in paths
        )

    assert saved("ours") == saved("fairseq") != []


@pytest.mark.parametrize("name", ["adam plateau", "nag polynomial_decay", "adam cosine"])
def test_validate_gives_the_loss_that_fairseq_saved_with_its_checkpoint(data, runs, name):
    path = runs / name / "start/checkpoint_last.pt"
    flags = "--cpu", "--batch-size", 7, "--log-format", "json"
    (line,) = re.findall(r"\{.*\}", seqtrain("validate", data, "--path", path, *flags).out)
    expected = read_archive(str(path))["extra_state"]["val_loss"]
    assert float(json.loads(line)["valid_loss"]) == pytest.approx(expected, abs=0.00101)
