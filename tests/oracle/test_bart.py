"""BART and mBART, pre-trained by the real fairseq, and fine-tuned by both programs."""

import json
import shutil

import pytest

from seqtrain.config.model import ModelOptions, architecture_defaults
from tests.oracle.test_training import COMMON, PRE_NORM, SMOOTHED, last_digit, logged
from tests.support.commands import seqtrain
from tests.support.corpora import make_data
from tests.support.decoding import assert_same_lines, tagged
from tests.support.fairseq import RUN_COMMANDS, fairseq_commands, fairseq_python, needs_fairseq

pytestmark = [needs_fairseq, pytest.mark.slow]

UPDATES = 60
SIZES = COMMON.replace("--arch transformer", "--decoder-embed-dim 16 --decoder-ffn-embed-dim 24")
LANGS = "--langs src,other,tgt"
NOISE = "--mask 0.3 --replace-length 1 --rotate 0 --sample-break-mode eos --tokens-per-sample 32"
MBART = f"--arch mbart_large {PRE_NORM} {LANGS}"
# name: (the model, the task of pre-training, the task of fine-tuning)
MODELS = {
    "bart": ("--arch bart_base", "--task denoising", "--task translation"),
    "mbart": (
        MBART,
        "--task multilingual_denoising --add-lang-token",
        "--task translation_from_pretrained_bart",
    ),
    "mbart with <s>": (
        MBART,
        None,  # that of mbart
        "--task translation_from_pretrained_bart --prepend-bos",
    ),
}
RESETS = "--reset-optimizer --reset-meters --reset-dataloader --reset-lr-scheduler"
JOB = f"{SIZES} --optimizer adam --batch-size 32"
# These tasks crash in fairseq 0.12.2: two declare a flag twice, and mBART's reads a lost attribute.
REPAIRED = """
import argparse, runpy, sys
import fairseq_cli.train  # first, as it sets up the log
from fairseq.models.bart import model
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

argparse._ActionsContainer._handle_conflict_error = lambda *_: None
TranslationFromPretrainedBARTTask.args = property(lambda task: task.cfg)
model.init_bert_params = lambda module: None  # too small a start for a tiny model to learn soon
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def monolingual(data, folder):
    """The layout that each of the two tasks of pre-training reads."""
    for language, side in (("", "src"), ("src", "src"), ("other", "src"), ("tgt", "tgt")):
        (folder / language).mkdir(exist_ok=True)
        for path in data.glob(f"*.src-tgt.{side}.*"):
            shutil.copy(path, folder / language / path.name.replace(f".src-tgt.{side}", ""))
    shutil.copy(data / "dict.src.txt", folder / "dict.txt")
    return folder


def fine_tuning(folder, name, who):
    model, _, task = MODELS[name]
    flags = f"{model} {task} {JOB} {SMOOTHED} {RESETS} --lr 0.01 --max-update {UPDATES}"
    start = folder / name.split()[0] / "start/checkpoint_last.pt"
    where = "--restore-file", start, "--save-dir", folder / name / who
    return [folder / "bin", "-s", "src", "-t", "tgt", *flags.split(), *where]


def generation(folder, name):
    task = f"{MODELS[name][2]} {LANGS * (name != 'bart')} --cpu --beam 1 --max-len-b 12"
    return [folder / "bin", "-s", "src", "-t", "tgt", *task.split()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    data = make_data(folder, "--joined-dictionary", task="copy", lengths=(1, 2), words=5, train=640)
    text, commands = monolingual(data, folder / "monolingual"), []
    for name, (model, task, _) in MODELS.items():
        (own := folder / name).mkdir()
        if task:
            flags = f"{model} {task} {JOB} {NOISE} --lr 0.001 --max-update 1".split()
            commands.append([own / "start.log", "train", text, *flags, "--save-dir", own / "start"])
        theirs = own / "fairseq/checkpoint_last.pt"
        commands += [
            [own / "fairseq.log", "train", *fine_tuning(folder, name, "fairseq")],
            [own / "generate.log", "generate", *generation(folder, name), "--path", theirs],
        ]
    run_in_fairseq(commands)
    return folder


def run_in_fairseq(commands):
    fairseq_commands(commands, ["-c", REPAIRED, RUN_COMMANDS])


@pytest.fixture(scope="module")
def our_logs(folder):
    return {name: seqtrain("train", *fine_tuning(folder, name, "ours")).out for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuning_follows_fairseq(folder, our_logs, name):
    ours, theirs = our_logs[name], (folder / name / "fairseq.log").read_text()
    assert list(logged(theirs, "train_inner")) == list(range(1, UPDATES + 1))
    for tag, keys in (
        ("train_inner", ["epoch", "wpb", "bsz", "loss", "nll_loss", "gnorm"]),
        ("valid", ["epoch", "loss", "nll_loss"]),
    ):
        found = logged(ours, tag)
        for update, figures in logged(theirs, tag).items():
            for key in keys:
                close = pytest.approx(figures[key], abs=2.01 * last_digit(key, figures[key]))
                assert found[update][key] == close, f"{tag} {key} at update {update}"


def translations(output):
    """fairseq's mBART goes on after the end marker, to a language's token, and scores that too."""
    found = {number: fields[-1] for kind, number, fields in tagged(output) if kind == "H"}
    assert len(set(found.values())) > 3
    return found


@pytest.mark.parametrize("name", MODELS)
def test_fairseq_s_model_translates_alike_with_and_without_the_task_s_flags(folder, name):
    theirs, words = (folder / name / "generate.log").read_text(), generation(folder, name)
    path = "--path", folder / name / "fairseq/checkpoint_last.pt"
    ours = seqtrain("generate", *words, *path).out
    assert translations(ours) == translations(theirs)
    if name == "bart":
        assert_same_lines(ours, theirs, same_order=False)
    assert_same_lines(seqtrain("generate", *words[:5], *words[-5:], *path).out, ours)


def test_fairseq_translates_with_our_mbart(folder, our_logs):
    path, output = folder / "mbart/ours/checkpoint_last.pt", folder / "exported.pt"
    seqtrain("export", "--path", path, "--format", "fairseq", "--output", output)
    words, log = generation(folder, "mbart"), folder / "exported.log"
    run_in_fairseq([[log, "generate", *words, "--path", output]])
    ours = seqtrain("generate", *words, "--path", path).out
    assert translations(ours) == translations(log.read_text())


ARCHITECTURES = """
import argparse, json, sys
from fairseq.models import ARCH_CONFIG_REGISTRY

found = {name: argparse.Namespace() for name in sys.argv[1:]}
for name, args in found.items():
    ARCH_CONFIG_REGISTRY[name](args)
print(json.dumps({name: vars(args) for name, args in found.items()}))
"""


def test_the_architectures_have_fairseq_s_settings():
    names = "bart_base", "bart_large", "mbart_base", "mbart_base_wmt20", "mbart_large"
    found = json.loads(fairseq_python("-c", ARCHITECTURES, *names).splitlines()[-1])
    for name in names:
        ours = ModelOptions.from_dict(architecture_defaults({"arch": name})).to_dict()
        shared = ours.keys() & found[name].keys()
        assert len(shared) > 15
        assert {key: ours[key] for key in shared} == {key: found[name][key] for key in shared}
