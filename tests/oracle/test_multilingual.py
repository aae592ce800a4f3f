"""--task translation_multi_simple_epoch, beside the real fairseq."""

import json
import os
import re

import pytest

from seqtrain.data.sampler import BatchSampler
from tests.oracle.test_training import COMMON, PRE_NORM, SMOOTHED, UPDATES, last_digit, logged
from tests.support.commands import seqtrain
from tests.support.decoding import assert_same_lines
from tests.support.fairseq import fairseq_commands, fairseq_python, needs_fairseq
from tests.support.multilingual import PAIRS, make_fairseq_data
from tests.support.plans import task_of

pytestmark = [needs_fairseq, pytest.mark.slow]

TASK = "--task translation_multi_simple_epoch"
EPOCHS = 6
# name: (language tokens and dictionaries, sampling). {} is the corpus's folder.
TRAINED = {
    "target before the source": (
        "--encoder-langtok tgt",
        "--sampling-method temperature --sampling-temperature 3",
    ),
    "as M2M100": (
        "--encoder-langtok src --decoder-langtok --lang-dict {}/langs.txt "
        "--fixed-dictionary {}/fixed.txt",
        "--sampling-method uniform --virtual-epoch-size 150",
    ),
    "as mBART": (
        "--encoder-langtok src --decoder-langtok --lang-tok-replacing-bos-eos "
        "--lang-tok-style mbart --langs fr,cs,en,de",
        """--sampling-weights {"main:en-de":1,"main:en-fr":2.5,"main:de-en":0.5}""",
    ),
}
SAMPLED = {
    **TRAINED,
    "joined": ("--decoder-langtok", "--seed 7"),
    "joined, in virtual epochs": ("--decoder-langtok", "--virtual-epoch-size 100"),
    "a given size": (
        "--encoder-langtok tgt --source-dict {}/fixed.txt --target-dict {}/dict.txt",
        "--sampling-weights-from-file {}/weights.json --virtual-data-size 131",
    ),
    "round robin": ("--encoder-langtok tgt", "--sampling-method RoundRobin"),
    "two directories": ("--decoder-langtok", "--sampling-method temperature"),
    "two directories, in virtual epochs": (
        "--decoder-langtok",
        "--sampling-method temperature --virtual-epoch-size 90 --virtual-data-size 170",
    ),
}

# Asks the task for each epoch's batches as the trainer does.
FAIRSEQS_BATCHES = """
import json, sys
from fairseq import options, tasks

command_lines, epochs = json.load(sys.stdin)
answers = {}
for name, words in command_lines.items():
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    args.max_source_positions = args.max_target_positions = 1024
    task = tasks.setup_task(args)
    found = []
    for epoch in range(1, epochs + 1):
        if epoch == 1 or task.has_sharded_data("train"):
            task.load_dataset("train", epoch=epoch, combine=True)
        iterator = task.get_batch_iterator(
            task.dataset("train"),
            max_tokens=args.max_tokens,
            max_positions=(1024, 1024),
            required_batch_size_multiple=args.required_batch_size_multiple,
            seed=args.seed,
            epoch=epoch,
        ) if epoch == 1 or args.sampling_method != "RoundRobin" else iterator
        found.append([
            sorted(zip(*(tensor.tolist() for tensor in (
                b["net_input"]["src_tokens"], b["net_input"]["prev_output_tokens"], b["target"]
            ))))
            for b in iterator.next_epoch_itr()
        ])
    answers[name] = [task.source_dictionary.symbols, task.target_dictionary.symbols, found]
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    make_fairseq_data(folder)
    make_fairseq_data(folder / "more", {"en-de": 50, "en-fr": 70}, seed=1)
    (folder / "langs.txt").write_text("fr\n\nen\nde\nja\n")
    (folder / "fixed.txt").write_text((folder / "dict.txt").read_text() + "__en__ 1\nextra 1\n")
    (folder / "weights.json").write_text('{"main:en-de": 3, "main:en-fr": 1, "main:de-en": 0.2}')
    return folder


def task_flags(corpus, name):
    tokens = SAMPLED[name][0].replace("{}", str(corpus))
    return [*TASK.split(), "--lang-pairs", PAIRS, *tokens.split()]


def job(corpus, name):
    data = f"{corpus}/bin:{corpus}/more/bin" if "directories" in name else f"{corpus}/bin"
    flags = f"{COMMON} {PRE_NORM} {SMOOTHED} --optimizer adam --lr 0.01 --max-tokens 100"
    sampling = SAMPLED[name][1].replace("{}", str(corpus))
    return [data, *task_flags(corpus, name), *flags.split(), *sampling.split()]


@pytest.fixture(scope="module")
def answers(corpus):
    question = json.dumps([{name: job(corpus, name) for name in SAMPLED}, EPOCHS])
    return json.loads(fairseq_python("-c", FAIRSEQS_BATCHES, stdin=question).splitlines()[-1])


def sorted_rows(batch):
    columns = batch.source.tokens, batch.target.tokens, batch.labels
    return sorted(map(list, zip(*(column.tolist() for column in columns), strict=True)))


@pytest.mark.parametrize("name", SAMPLED)
def test_dictionaries_epochs_and_batches_are_fairseq_s(corpus, answers, name):
    cfg, task = task_of(*job(corpus, name))
    vocabulary = task.vocabulary
    source, target, epochs = answers[name]
    assert [list(vocabulary.source.symbols), list(vocabulary.target.symbols)] == [source, target]
    if name == "two directories, in virtual epochs":
        epochs = epochs[:2]  # the first draw, after which fairseq changes directory an epoch late
    for epoch, theirs in enumerate(epochs, 1):
        batches = BatchSampler(
            task.training_set(epoch),
            vocabulary,
            cfg.batch,
            cfg.model,
            seed=cfg.job.seed,
            training=True,
            static_shapes=False,
        ).batches(epoch)
        assert len(theirs) > 2
        assert [sorted_rows(batches.batch(i)) for i in range(len(batches))] == theirs, epoch


def to_fairseq(save_dir):
    words = "--path", save_dir / "checkpoint_last.pt", "--output", save_dir / "exported.pt"
    seqtrain("export", *words, "--format", "fairseq")
    return save_dir / "exported.pt"


def decodings(corpus, name):
    """Command, whose model it takes, and the words but for --path."""
    common = [corpus / "bin", *task_flags(corpus, name), "--cpu", "--beam", 3, "--max-len-b", 9]
    common += "--num-workers", 0
    theirs = "generate", "fairseq", [*common, "-s", "en", "-t", "fr"]
    if "--decoder-langtok" not in common:
        return [theirs, ("generate", "ours", [*common, "-s", "de", "-t", "en", "--nbest", 2])]
    typed = "-s", "en", "-t", "de", "--input", corpus / "test.en-de.en"
    return [theirs, ("interactive", "ours", [*common, *typed])]


@pytest.fixture(scope="module")
def runs(corpus):
    """Both programs go on from one exported checkpoint. Then fairseq decodes both results."""
    commands = []
    for name in TRAINED:
        folder, words = corpus / name, job(corpus, name)
        seqtrain("train", *words, "--max-update", 1, "--save-dir", folder / "start")
        words += "--finetune-from-model", to_fairseq(folder / "start"), "--max-update", UPDATES
        (folder / "ours.log").write_text(
            seqtrain("train", *words, "--save-dir", folder / "ours").out
        )
        words += "--save-dir", folder / "fairseq", "--log-file", folder / "fairseq.log"
        commands.append([os.devnull, "train", *words])
        paths = {
            "fairseq": folder / "fairseq/checkpoint_last.pt",
            "ours": to_fairseq(folder / "ours"),
        }
        for command, whose, words in decodings(corpus, name):
            commands.append(
                [folder / f"{command}.{whose}", command, *words, "--path", paths[whose]]
            )
    fairseq_commands(commands)
    return corpus


@pytest.mark.parametrize("name", TRAINED)
def test_fifty_updates_follow_fairseq(runs, name):
    ours, theirs = ((runs / name / f"{who}.log").read_text() for who in ("ours", "fairseq"))
    ours = re.sub(r".*valid\.\w\w-\w\w.*", "", ours)  # fairseq reports no single direction
    assert list(logged(theirs, "train_inner")) == list(range(1, UPDATES + 1))
    for tag, keys in (
        ("train_inner", ["epoch", "wpb", "bsz", "loss", "nll_loss", "gnorm"]),
        ("valid", ["epoch", "loss", "nll_loss"]),
    ):
        found, expected = logged(ours, tag), logged(theirs, tag)
        assert list(found) == list(expected) and len(expected) > 1
        for update, figures in expected.items():
            for key in keys:
                close = pytest.approx(figures[key], abs=1.01 * last_digit(key, figures[key]))
                assert found[update][key] == close, f"{tag} {key} at update {update}"


@pytest.mark.parametrize("name", TRAINED)
def test_each_program_s_model_gives_the_same_hypotheses_in_the_other(runs, name):
    for command, whose, words in decodings(runs, name):
        ours = seqtrain(command, *words, "--path", runs / name / whose / "checkpoint_last.pt").out
        assert_same_lines(ours, (runs / name / f"{command}.{whose}").read_text(), same_order=False)


def test_fairseq_s_checkpoint_brings_its_language_tokens_along(runs):
    name = "as mBART"
    path = runs / name / "fairseq/checkpoint_last.pt"
    words = "--cpu", "--beam", 3, "--max-len-b", 9, "-s", "en", "-t", "fr"
    ours = seqtrain("generate", runs / "bin", *words, "--path", path)
    assert_same_lines(ours.out, (runs / name / "generate.fairseq").read_text(), same_order=False)


def test_validate_gives_fairseq_s_loss_over_all_directions(runs):
    name = "as M2M100"
    words = *task_flags(runs, name), "--path", runs / name / "fairseq/checkpoint_last.pt"
    log = seqtrain("validate", runs / "bin", *words, "--cpu", "--log-format", "json").out
    loss = float(json.loads(re.findall(r"\{.*\}", log)[0])["valid_loss"])
    expected = logged((runs / name / "fairseq.log").read_text(), "valid")[UPDATES]["loss"]
    assert loss == pytest.approx(expected, abs=0.00101)
