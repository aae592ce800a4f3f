"""A run has one result. Its directory stands for it, its gates judge it, and it is never lost."""

import json
import shutil
from dataclasses import replace

import pytest

from seqtrain.checkpoint.files import checkpoint_at, load_checkpoint
from seqtrain.train.validation import Validator
from tests.support.commands import TINY_MODEL, record, seqtrain
from tests.train.jobs import contents, train

RECIPE = [*TINY_MODEL, "--cpu", "--max-tokens", 256, "--validate-interval", 1]
WORSENS = "--lr 0.003,0.003,1 --max-epoch 3"
"""Its third epoch is much worse than its second."""


def loss_of(path, data, folder):
    """Measures a model with `validate`, apart from the run that trained it."""
    seqtrain("validate", data, "--path", path, "--metrics-file", folder / "measured/metrics.jsonl")
    return record(folder / "measured", "valid")[-1]["loss"]


def updates_of(path):
    return load_checkpoint(path, "none").progress.num_updates


@pytest.fixture(scope="module")
def worsened(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worsened")
    train(data, folder, WORSENS)
    losses = [entry["loss"] for entry in record(folder, "valid")]
    assert losses[1] < min(losses[0], losses[2] - 0.1)
    return folder


@pytest.fixture
def run(worsened, tmp_path):
    return shutil.copytree(worsened, tmp_path / "run")


@pytest.fixture(scope="module")
def changed(data, tmp_path_factory):
    """The same training data, with other validation text."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("changed") / "data")
    for path in folder.glob("test.*"):
        path.replace(folder / path.name.replace("test", "valid"))
    return folder


def test_s56_a_recipe_hands_over_its_best_translator_whatever_the_loss(data, tmp_path, monkeypatch):
    measure = Validator._measure

    def with_rising_loss(self, subset, model, epoch, num_updates):
        return replace(measure(self, subset, model, epoch, num_updates), loss=float(epoch))

    monkeypatch.setattr(Validator, "_measure", with_rising_loss)
    out = seqtrain("train", data, *RECIPE, "--max-epoch", 4, "--save-dir", tmp_path).out
    best = max(record(tmp_path, "valid")[::-1], key=lambda entry: round(entry["chrf"], 2))
    assert updates_of(tmp_path) == best["num_updates"] and best["epoch"] > 1
    assert f"The run's result is {tmp_path}/checkpoint_best.pt" in out.splitlines()[-1]


def test_s56_without_scores_a_recipe_hands_over_its_last_model(data, tmp_path):
    seqtrain("train", data, *RECIPE, "--max-epoch", 1, "--no-eval-bleu", "--save-dir", tmp_path)
    assert checkpoint_at(tmp_path).endswith("checkpoint_last.pt")


@pytest.mark.parametrize("flag", ["--disable-validation", "--validate-after-updates 99"])
def test_s56_a_best_checkpoint_that_was_never_compared_is_not_the_result(data, run, flag):
    assert updates_of(run) == 10
    train(data, run, f"{WORSENS} --max-epoch 4 {flag}")
    assert updates_of(run) == 20 and updates_of(run / "checkpoint_best.pt") == 10


@pytest.mark.parametrize("again", [False, True])
def test_s57_gates_judge_the_model_that_is_handed_over(data, worsened, tmp_path, again):
    loss = loss_of(worsened, data, tmp_path)
    for name, margin, status in (("passes", 0.001, 0), ("fails", -0.001, 3)):
        if again:
            shutil.copytree(worsened, tmp_path / name)
        train(data, tmp_path / name, f"{WORSENS} --target-valid-loss {loss + margin}", status)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--reset-meters",
        "--best-checkpoint-metric nll_loss",
        "--bf16",
    ],
)
def test_s58_the_old_best_is_measured_anew_and_stays_until_beaten(changed, run, tmp_path, flags):
    best = (run / "checkpoint_best.pt").read_bytes()
    gate = f"--target-valid-loss 100 --json {tmp_path}/report.json"
    train(changed, run, f"{WORSENS} --max-epoch 4 {gate} {flags}")
    assert (run / "checkpoint_best.pt").read_bytes() == best and updates_of(run) == 10
    (verdict,) = json.loads((tmp_path / "report.json").read_text())["gates"]
    assert verdict["value"] == pytest.approx(
        loss_of(run, changed, tmp_path), rel=0.01 if flags else 1e-5
    )


def test_s58_a_finished_job_is_judged_on_its_new_validation_text(changed, run, worsened, tmp_path):
    loss = loss_of(run, changed, tmp_path)
    for margin, status in ((0.001, 0), (-0.001, 3)):
        train(changed, run, f"{WORSENS} --target-valid-loss {loss + margin}", status)
    assert contents(run) == contents(worsened)


@pytest.mark.parametrize(
    "flags",
    [
        "--restore-file {elsewhere}/checkpoint1.pt",
        "--restore-file {elsewhere} --reset-optimizer --reset-dataloader",
        "--restore-file {run}/checkpoint_best.pt --reset-optimizer --reset-dataloader",
        "--reset-optimizer --reset-dataloader",
        "--reset-optimizer --reset-dataloader --no-last-checkpoints",
        "--seed 2 # without the last checkpoint",
    ],
)
def test_s59_another_job_keeps_the_earlier_runs_files(data, run, worsened, flags):
    flags, _, note = flags.format(run=run, elsewhere=worsened).partition("#")
    if note:
        (run / "checkpoint_last.pt").unlink()
    before = {name: content for name, content in contents(run).items() if name[0] != "."}
    train(data, run, f"{flags} --max-epoch 2")
    (earlier,) = (run / "earlier").iterdir()
    assert contents(earlier) == before
    assert not {path.read_bytes() for path in run.glob("*.pt")} & set(before.values())
    assert "nothing was trained" in train(data, run, f"{flags} --max-epoch 2").out


def test_s59_going_back_to_an_older_checkpoint_keeps_the_later_ones(data, run, worsened):
    train(data, run, f"--lr 1 --max-epoch 2 --restore-file {run}/checkpoint1.pt")
    (earlier,) = (run / "earlier").iterdir()
    for name in ("checkpoint2.pt", "checkpoint3.pt", "checkpoint_last.pt"):
        assert (earlier / name).read_bytes() == (worsened / name).read_bytes()
    assert (run / "checkpoint_best.pt").read_bytes() == (
        worsened / "checkpoint_best.pt"
    ).read_bytes()
    assert (run / "checkpoint1.pt").exists()


def test_s59_a_job_that_ends_before_its_first_save_leaves_the_models_in_place(data, run, worsened):
    train(data, run, "--reset-optimizer --reset-dataloader --lr 1e30 --max-epoch 1", status=4)
    assert all(
        (run / path.name).read_bytes() == path.read_bytes() for path in worsened.glob("*.pt")
    )
    (earlier,) = (run / "earlier").iterdir()
    assert (earlier / "metrics.jsonl").read_bytes() == (worsened / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("edit", ["hand-written", "comment", "value"])
def test_s61_a_configuration_of_the_users_stays(data, run, edit):
    config = run / "config.toml"
    text = {
        "hand-written": "seed = 1\n",
        "comment": f"{config.read_text()}# my note\n",
        "value": config.read_text().replace("max_epoch = 3", "max_epoch = 9"),
    }[edit]
    config.write_text(text)
    train(data, run, f"--config {config} {WORSENS} --max-epoch 4")
    assert config.read_text() == text
    assert "max_epoch = 4" in (run / "config.resolved.toml").read_text()


def test_s61_its_own_configuration_is_renewed_without_a_one_off_stop(data, run):
    train(data, run, f"{WORSENS} --max-epoch 5 --stop-at-update 16")
    seqtrain("train", "--config", run / "config.toml")
    assert updates_of(run / "checkpoint_last.pt") == 25


@pytest.mark.parametrize(
    "start", ["--finetune-from-model {}", "--restore-file {} --reset-optimizer"]
)
def test_s63_a_finished_job_does_not_pass_for_one_from_a_retrained_model(data, tmp_path, start):
    base = tmp_path / "base"
    job = f"{start.format(base)} --max-update 2 --target-valid-loss 100"
    train(data, base, "--max-update 1")
    for _ in range(2):
        train(data, tmp_path / "run", job)
    shutil.rmtree(base)
    train(data, base, "--max-update 1 --seed 2")
    assert "the model that it started from" in train(data, tmp_path / "run", job, status=2).err


def test_s63_a_finished_job_does_not_pass_for_one_with_other_clipping(data, run):
    job = f"{WORSENS} --clip-norm 1e-9 --target-valid-loss 100"
    assert "--clip-norm 0.0 -> 1e-09" in train(data, run, job, status=2).err


def test_a_model_is_not_fine_tuned_with_the_heads_of_another_architecture(data, tmp_path):
    train(data, tmp_path / "base", "--max-update 1 --encoder-attention-heads 4")
    job = f"--finetune-from-model {tmp_path}/base --max-update 1"
    assert "--encoder-attention-heads 4 -> 2" in train(data, tmp_path / "run", job, status=2).err
