"""Files in fairseq's layouts, made here without fairseq. The oracle tests use its real ones."""

import argparse
import os
import sys
import types

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.checkpoint.restore import load_model
from seqtrain.errors import InputError
from tests.checkpoint.tiny import assert_same_tensors, tiny_checkpoint
from tests.support.commands import TINY, seqtrain
from tests.support.old_fairseq import in_old_layout


def fairseq_payload(checkpoint, **flags):
    flags = {**checkpoint.settings, "optimizer": "adam", **flags}
    return {"args": argparse.Namespace(**flags), "model": checkpoint.model}


@pytest.fixture
def old_meter(monkeypatch):
    """An object that pickles as fairseq.meters.AverageMeter."""
    module = types.ModuleType("fairseq.meters")
    module.AverageMeter = type("AverageMeter", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "fairseq", types.ModuleType("fairseq"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    meter = module.AverageMeter()
    meter.sum = torch.tensor(3.0)
    return meter


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("flattened", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_the_forks_layout_loads_with_its_adam_state_and_position(
    tmp_path, old_meter, monkeypatch, zipped, flattened, tied
):
    ours = tiny_checkpoint(30, share_all_embeddings=tied, decoder_normalize_before=True)
    states = ours.optimizer.tensors
    moments = {
        kind: list(in_old_layout({name: s[kind] for name, s in states.items()}).values())
        for kind in ("exp_avg", "exp_avg_sq")
    }
    if flattened:
        moments = {kind: [torch.cat([t.flatten() for t in ts])] for kind, ts in moments.items()}
    addresses = [9000 - 8 * index for index in range(len(moments["exp_avg"]))]
    payload = fairseq_payload(ours, distributed_world_size=8, adam_betas="(0.9, 0.98)")
    payload["model"] = in_old_layout(ours.model)
    if tied:
        del payload["model"]["decoder.embed_out"]
    payload["optimizer_history"] = [{"num_updates": 30, "lr_scheduler_state": {"best": None}}]
    payload["extra_state"] = {
        "train_iterator": {"epoch": 2, "iterations_in_epoch": 5},
        "train_meters": {"train_loss": old_meter},
        "best": 4.5,
    }
    payload["last_optimizer_state"] = {
        "param_groups": [{"params": addresses}],
        "state": {
            address: {"step": 29, **{kind: moments[kind][index] for kind in moments}}
            for index, address in enumerate(addresses)
        },
        "loss_scale": 16.0,
    }
    torch.save(payload, tmp_path / "old.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.undo()

    loaded = load_checkpoint(tmp_path / "old.pt")
    assert_same_tensors(loaded.model, ours.model)
    assert_same_tensors(loaded.optimizer.tensors, states)
    progress = loaded.progress
    assert (progress.epoch, progress.position, progress.num_updates) == (2, 40, 30)
    assert (loaded.optimizer.steps, progress.best) == (29, 4.5)
    assert loaded.parts == {"loss_scale": {"scale": 16.0}} and "fairseq" not in sys.modules


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("culprit", ["mkdir", "eval"])
def test_an_unsafe_object_is_named_and_never_run(tmp_path, zipped, culprit):
    sign = str(tmp_path / "it ran")
    payload = fairseq_payload(tiny_checkpoint())
    payload["args"].hook = {
        "mkdir": Payload(os.mkdir, sign),
        "eval": Payload(eval, f"open({sign!r}, 'w')"),
    }[culprit]
    torch.save(payload, tmp_path / "bad.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=rf"bad\.pt: holds an object, \S*{culprit}, that cannot"):
        load_checkpoint(tmp_path / "bad.pt")
    assert not os.path.exists(sign)


def commands_on(path, data, folder):
    """Every command that takes a checkpoint."""
    short = "--cpu", "--max-len-b", "3"
    train = "train", data, *TINY, "--cpu", "--batch-size", "8", "--no-save", "--max-update", "1"
    return [
        ["validate", data, "--path", path, "--cpu", "--batch-size", "8"],
        ["generate", data, "--path", path, *short],
        ["interactive", data, "--path", path, *short],
        ["translate", data, "--path", path, *short],
        ["average", "--inputs", path, path, "--output", folder / "average.pt"],
        ["export", "--path", path, "--format", "fairseq", "--output", folder / "export.pt"],
        [*train, "--save-dir", folder, "--restore-file", path],
        [*train, "--save-dir", folder, "--finetune-from-model", path],
    ]


def test_every_command_takes_a_namespace_and_names_an_unsafe_object(data, tmp_path):
    words = " ".join((data / "dict.src.txt").read_text().split()[::2])
    sizes = {"embed_dim": 32, "ffn_embed_dim": 64}
    options = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    payload = fairseq_payload(tiny_checkpoint(words=words, **options))
    torch.save(payload, tmp_path / "good.pt")
    payload["args"].hook = Payload(os.mkdir, str(tmp_path / "it ran"))
    torch.save(payload, tmp_path / "bad.pt")
    for command in commands_on(tmp_path / "bad.pt", data, tmp_path):
        assert "bad.pt: holds an object, posix.mkdir," in seqtrain(*command, status=2).err
    assert sorted(os.listdir(tmp_path)) == ["bad.pt", "good.pt"]
    for command in commands_on(tmp_path / "good.pt", data, tmp_path):
        assert seqtrain(*command, stdin=b"w1 w2\n").out


def test_reading_leaves_torchs_list_of_safe_classes_as_it_was(tmp_path):
    torch.save(fairseq_payload(tiny_checkpoint()), tmp_path / "model.pt")
    before = set(torch.serialization.get_safe_globals())
    load_checkpoint(tmp_path / "model.pt")
    assert set(torch.serialization.get_safe_globals()) == before


def test_dictionaries_come_from_the_data_and_must_fit(tmp_path):
    ours, path = tiny_checkpoint(), tmp_path / "model.pt"
    torch.save(fairseq_payload(ours, arch="a_users_own"), path)
    assert load_model(path, vocabulary=ours.vocabulary).vocabulary is ours.vocabulary
    with pytest.raises(InputError, match="holds no dictionaries"):
        load_model(path)
    with pytest.raises(InputError, match=r"has 7 rows, but dict\.src\.txt makes 6"):
        load_model(path, vocabulary=tiny_checkpoint(words="a b").vocabulary)


def test_models_that_we_cannot_run_are_refused_by_name(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(fairseq_payload(tiny_checkpoint(), cross_self_attention=True), path)
    with pytest.raises(InputError, match="--cross-self-attention"):
        load_checkpoint(path)
    torch.save({"args": argparse.Namespace(arch="lstm"), "model": {"w": torch.ones(1)}}, path)
    with pytest.raises(InputError, match=r"\(lstm\)"):
        load_checkpoint(path)
