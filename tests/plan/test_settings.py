"""Which settings count, for a new run and for a resumed one, as a table."""

import shutil
from pathlib import Path

import pytest

from seqtrain.cli.demo_corpus import write_corpus
from seqtrain.config.effects import Effect
from seqtrain.config.file import config_text
from seqtrain.config.recipes import RECIPE_OPTIONS, RECIPES
from seqtrain.config.sources import explicit_values
from seqtrain.corpus.inputs import CorpusInput
from seqtrain.errors import InputError
from seqtrain.plan import find_start
from tests.plan.runs import plan, save
from tests.support.multilingual import make_fairseq_data

pytestmark = pytest.mark.usefixtures("folder")
FAIRSEQ = "--optimizer adam --lr 0.1 --arch transformer_tiny --max-tokens 99"
TUNE = "--finetune-from-model base.pt"


def write_config(job):
    Path("run/config.toml").write_text(config_text(explicit_values(job.settings)))


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ("", "auto"),
        ("--lr-scheduler fixed", "auto"),
        ("--recipe base --optimizer sgd", "base"),
        (FAIRSEQ, None),
        (TUNE, "finetune"),
        (f"{TUNE} --optimizer adam", None),
        ("--restore-file base.pt --reset-optimizer", "finetune"),
        ("--restore-file base.pt", "auto"),
    ],
)
def test_the_recipe_of_a_new_run(flags, recipe):
    job = plan(f"data {flags}")
    assert job.settings.recipe == recipe
    assert job.sources.recipe_values.keys() <= RECIPE_OPTIONS


@pytest.mark.parametrize("start", ["", TUNE])
def test_s64_a_learning_rate_alone_changes_only_the_learning_rate(start):
    usual, changed = plan(f"data {start}").settings, plan(f"data {start} --lr 5e-5").settings
    assert changed.to_dict() == {**usual.to_dict(), "lr": [5e-5]}


def test_s62_a_flag_ends_a_run_in_place_of_its_configuration():
    write_config(save("data"))
    settings = plan("--config run/config.toml --max-epoch 60").settings
    assert (settings.max_epoch, settings.max_update) == (60, 0)


@pytest.mark.parametrize("flags", ["", "--recipe small-best", TUNE])
def test_s62_a_run_keeps_its_recipe_through_its_configuration_and_new_defaults(flags, monkeypatch):
    first = save(f"data {flags}")
    write_config(first)
    monkeypatch.setitem(RECIPES, first.settings.recipe, {"seed": 9})
    assert save("--config run/config.toml").settings.recipe == first.settings.recipe
    assert plan(f"data {flags}").settings == first.settings


def test_a_bare_command_does_not_continue_a_run_without_a_recipe():
    write_config(save(f"data {FAIRSEQ}"))
    with pytest.raises(InputError, match=r"--config run/config\.toml"):
        plan("data")


@pytest.mark.parametrize(
    ("before", "now", "effects"),
    [
        ("", "--clip-norm 1e-9", "LEARNING"),
        ("--dropout 0.01", "", "LEARNING IDENTITY"),
        ("", "--seed 2", "LEARNING BATCH_ORDER IDENTITY"),
        ("", "--max-tokens 64", "DEVICE_FIT BATCH_ORDER"),
        ("", "--bf16", "DEVICE_FIT"),
        ("--max-update 5", "--max-update 9", "LENGTH"),
        ("--eval-bleu", """--eval-bleu --eval-bleu-args '{"beam": 2}'""", "VALIDATION"),
        ("", "--log-interval 3 --target-valid-loss 2 --store-ema --patience 3", ""),
    ],
)
def test_what_a_change_means_for_a_resumed_run(before, now, effects):
    save(f"data {before}")
    changes = plan(f"data {now}").differences.settings
    assert changes
    assert [effect.name for effect in Effect if changes.affecting(effect)] == effects.split()


@pytest.mark.parametrize(
    ("now", "message"),
    [
        ("data --decoder-attention-heads 2", "--decoder-attention-heads 4 -> 2"),
        ("data --arch transformer_tiny", "belong to another model"),
        ("data --lora-rank 2", "--lora-rank 0 -> 2"),
        ("data -s tgt -t src", "translates src to tgt"),
    ],
)
def test_what_a_resumed_run_refuses(now, message):
    save("data")
    with pytest.raises(InputError, match=message):
        plan(now)


def test_a_requeued_job_keeps_its_batch_on_fewer_devices():
    first = save("data", workers=8).settings
    assert plan("data").for_workers(2).settings.to_dict() == {**first.to_dict(), "update_freq": [4]}


def test_a_spell_on_more_devices_does_not_enlarge_the_batch_for_good():
    assert [save("data", workers=n).settings.update_freq for n in (1, 8, 1)] == [[1], [1], [1]]


def test_s63_every_directory_counts_as_the_data_of_several_directions():
    shutil.copytree("data", "second")
    job = "data:second --lang-pairs src-tgt,tgt-src"
    save(job)
    assert not plan(job).differences.training_data
    for path in Path("other").glob("train.*"):
        shutil.copy(path, "second")
    assert plan(job).differences.training_data


def test_s65_a_run_resumes_when_the_folder_of_its_base_model_is_gone():
    save("data --save-dir base", "models/base/checkpoint_last.pt")
    first = save("data --finetune-from-model models/base")
    shutil.rmtree("models")
    again = plan("data --finetune-from-model models/base")
    assert again.start.resumes and again.settings == first.settings


@pytest.fixture
def text():
    write_corpus(Path(), {"train": 60, "valid": 5}, seed=1)
    return "--trainpref train -s en -t de"


def add_a_pair():
    for language, line in (("en", "A new line.\n"), ("de", "Eine neue Zeile.\n")):
        with open(f"train.{language}", "a") as file:
            file.write(line)


def test_s65_a_longer_corpus_resumes_with_the_runs_own_subwords(text):
    first = save(f"{text} --validpref valid")
    add_a_pair()
    again = plan(f"{text} --validpref valid")
    assert again.differences.training_data and again.vocabulary == first.vocabulary


def test_s65_a_longer_corpus_is_refused_where_it_would_validate_on_trained_pairs(text):
    save(f"{text} --valid-size 5")
    add_a_pair()
    with pytest.raises(InputError, match=r"(?s)the corpus has changed.*--finetune-from-model"):
        plan(f"{text} --valid-size 5")


@pytest.mark.parametrize("start", ["", "--finetune-from-model text.pt -t fr"])
def test_a_start_parses_the_corpus_once_and_a_resume_not_at_all(text, start, monkeypatch):
    save(f"{text} --valid-size 4 --save-dir text", "text.pt")
    shutil.copy("train.de", "train.fr")
    parsed, headers, blocks, load = [], [], CorpusInput.blocks, find_start.load_checkpoint
    monkeypatch.setattr(CorpusInput, "blocks", lambda *args: parsed.append(1) or blocks(*args))
    first = save(f"{text} --valid-size 5 {start}")
    assert len(parsed) == 1
    monkeypatch.setattr(
        find_start, "load_checkpoint", lambda *args: headers.append(1) or load(*args)
    )
    again = plan(f"{text} --valid-size 5 {start}")
    assert (len(parsed), len(headers)) == (1, 1) and again.data.location == first.data.location


@pytest.mark.parametrize(
    "flags", ["--disable-validation --target-bleu 30", "--no-maximize-best-checkpoint-metric"]
)
def test_a_mistake_that_no_recipe_can_mend_costs_no_preparation(text, flags):
    with pytest.raises(InputError, match=r"--eval-bleu|--maximize"):
        plan(f"{text} --valid-size 5 {flags}")
    assert not Path("cache").exists()


@pytest.mark.parametrize(("metric", "maximizes"), [("bleu", True), ("loss", False)])
def test_a_recipe_knows_which_way_a_metric_improves(metric, maximizes):
    settings = plan(f"data --best-checkpoint-metric {metric}").settings
    assert settings.maximize_best_checkpoint_metric == maximizes


def test_a_model_that_could_not_know_its_target_language_is_refused(tmp_path):
    data = make_fairseq_data(tmp_path)
    job = f"{data} --task translation_multi_simple_epoch {FAIRSEQ} --lang-pairs"
    with pytest.raises(InputError, match="which of 2 languages to translate en into"):
        plan(f"{job} en-de,en-fr")
    assert len(plan(f"{job} en-fr,de-en").data.directions) == 2
