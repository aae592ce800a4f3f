"""What docs/architecture.md says can be added, added that way."""

import dataclasses
import re
import shutil

import pytest
import torch

from seqtrain.backends.base import SingleProcess
from seqtrain.backends.native import native_backend
from seqtrain.train.callbacks import Callback
from seqtrain.train.job import build_trainer
from tests.support.commands import ROOT, TINY, curve, record, seqtrain, seqtrain_process
from tests.support.plans import plan_of

_, TASK, CRITERION = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
)


@pytest.mark.slow
def test_a_criterion_is_one_new_file(data, tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "seqtrain", tmp_path / "seqtrain")
    (package / "train/criterions/with_accuracy.py").write_text(CRITERION)
    job = "train", data, *TINY, "--cpu", "--max-tokens", 256, "--max-epoch", 2
    seqtrain(*job, "--save-dir", tmp_path / "built-in")
    monkeypatch.chdir(tmp_path)
    ranked = "--best-checkpoint-metric", "accuracy", "--maximize-best-checkpoint-metric"
    own = "--criterion", "with_accuracy", *ranked, "--target-at-least", "accuracy=0.01"
    log = seqtrain_process(*job, *own, "--save-dir", "new").out

    for key in ("loss", "gnorm"):
        assert curve("new", key) == pytest.approx(curve("built-in", key), rel=1e-3)
    first, second = (entry["extra"]["accuracy"] for entry in record("new", "epoch"))
    assert 0 < first < second < 1
    assert f"| accuracy {round(record('new', 'valid')[-1]['extra']['accuracy'], 3):g} |" in log
    accuracies = [round(entry["extra"]["accuracy"], 3) for entry in record("new", "valid")]
    assert record("new", "valid")[-1]["best"] == {"accuracy": max(accuracies)}
    assert "gate --target-at-least accuracy passed" in log
    smoothed = "--criterion", "with_accuracy", "--label-smoothing", 0.1
    assert "--label-smoothing means nothing" in seqtrain_process(*job, *smoothed, status=2).err


@pytest.mark.slow
def test_a_task_is_one_new_file_and_its_model_decodes(data, tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "seqtrain", tmp_path / "seqtrain")
    (package / "data/tasks/denoising.py").write_text(TASK)
    monkeypatch.chdir(tmp_path)
    job = "train", data, *TINY, "--cpu", "--max-tokens", 256, "--max-epoch", 2
    seqtrain_process(*job, "--task", "denoising", "--save-dir", "run")
    sources = [(data.parent / f"{name}.src").read_text().splitlines() for name in ("train", "test")]
    tokens = sum(len(line.split()) + 1 for line in sources[0])
    assert [epoch["ntokens"] for epoch in record("run", "epoch")] == [tokens, tokens]
    seqtrain_process("validate", data, "--path", "run", "--metrics-file", "again/metrics.jsonl")
    best = min(entry["loss"] for entry in record("run", "valid"))
    assert record("again", "valid")[0]["loss"] == pytest.approx(best, rel=1e-5)
    lines = seqtrain_process("generate", data, "--path", "run", "--max-len-b", 3).out
    shown = {kind: re.findall(rf"^{kind}-\d+\t(.*)", lines, re.M) for kind in "ST"}
    assert sorted(shown["T"]) == sorted(sources[1]) != sorted(shown["S"])
    translate = "translate", "--path", "run", "--cpu", "--max-len-b", 3
    assert len(seqtrain_process(*translate, stdin=b"w1 w2\n").out.splitlines()) == 1


def trainer_for(data, folder, *flags, callbacks=()):
    words = data, *TINY, "--no-save", "--save-dir", folder, "--batch-size", 40, *flags
    plan = plan_of(*words)
    backend = native_backend(torch.device("cpu"), SingleProcess(), plan.config.distributed)
    return build_trainer(plan, backend, callbacks=callbacks)


def test_a_callback_sees_every_step_and_epoch(data, tmp_path):
    class Counts(Callback):
        def on_step_end(self, trainer, due):
            steps.append(trainer.state.steps)

        def on_epoch_end(self, trainer):
            epochs.append(dataclasses.replace(trainer.state))

    steps, epochs = [], []
    flags = "--max-epoch", 3, "--required-batch-size-multiple", 1
    trainer_for(data, tmp_path, *flags, callbacks=[Counts()]).fit()
    assert [state.num_updates for state in epochs] == [5, 10, 15]
    assert steps == list(range(1, 16))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_weights_masters_gradients_and_state_are_views_of_few_buffers(
    data, tmp_path, precision, optimizer
):
    flags = "--precision", precision, "--optimizer", optimizer, "--max-update", 2
    trainer = trainer_for(data, tmp_path, *flags)
    trainer.fit()
    trained, state = trainer.params.trained, trainer.optimizer._state

    def storages(tensors):
        return len({tensor.untyped_storage().data_ptr() for tensor in tensors})

    # The embeddings have one buffer, and all else another.
    assert len(trained) > 40 and storages(trainer.model.parameters()) == 2
    assert storages(p.grad for p in trained) == storages(p.master for p in trained) == 2
    assert storages(state[p]["exp_avg"] for p in trained if "exp_avg" in state[p]) == 2
