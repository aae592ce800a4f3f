import contextlib
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqtrain.checkpoint.files import load_checkpoint, write_checkpoint
from seqtrain.checkpoint.restore import load_model
from seqtrain.errors import InputError, RunError
from seqtrain.io.archive import DamagedCheckpoint
from seqtrain.model.state import ALL_EMBEDDINGS
from tests.checkpoint.tiny import assert_same, assert_same_tensors, tiny_checkpoint


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint, its bytes, and a path to put changed ones."""
    path = tmp_path_factory.mktemp("saved") / "model.pt"
    checkpoint = tiny_checkpoint(encoder_layers=0)
    write_checkpoint(checkpoint, path)
    return checkpoint, path.read_bytes(), path


def test_a_checkpoint_comes_back_as_it_was_and_plain_torch_reads_it(tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.progress.best = np.float64(1.5)
    write_checkpoint(checkpoint, tmp_path / "model.pt")
    assert_same(load_checkpoint(tmp_path / "model.pt"), checkpoint)
    payload = torch.load(tmp_path / "model.pt", weights_only=True)
    assert payload["version"] == 3 and payload["model"].keys() == checkpoint.model.keys()


def test_a_tied_table_is_stored_once_and_a_view_without_its_buffer(tmp_path):
    checkpoint = tiny_checkpoint(share_all_embeddings=True)
    buffer = torch.zeros(100_000)
    checkpoint.model = {name: tensor.clone() for name, tensor in checkpoint.model.items()}
    checkpoint.model["decoder.layers.0.fc1.bias"] = buffer[:6]
    write_checkpoint(checkpoint, tmp_path / "model.pt")
    weights = torch.load(tmp_path / "model.pt", weights_only=True)["model"]
    assert len({weights[name].data_ptr() for name in ALL_EMBEDDINGS}) == 1
    assert (tmp_path / "model.pt").stat().st_size < buffer.nbytes


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_numbers_that_are_not_finite_never_replace_a_checkpoint(tmp_path, part, value):
    name, path = "decoder.layers.0.fc2.bias", tmp_path / "model.pt"
    write_checkpoint(tiny_checkpoint(1), path)
    bad = tiny_checkpoint(2)
    (bad.model[name] if part == "model" else bad.optimizer.tensors[name]["exp_avg"])[1] = value
    with pytest.raises(RunError, match=f"{name} is not finite at update 2"):
        write_checkpoint(bad, path)
    assert load_checkpoint(path).progress.num_updates == 1


@given(st.floats(0, 1, exclude_max=True))
def test_a_checkpoint_cut_anywhere_is_called_damaged(saved, share):
    _, content, path = saved
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(DamagedCheckpoint, match=r"model\.pt: .*damaged"):
        load_checkpoint(path)


def refused_or_unchanged(saved, content):
    checkpoint, _, path = saved
    path.write_bytes(content)
    with contextlib.suppress(DamagedCheckpoint):
        assert_same_tensors(load_checkpoint(path, "weights").model, checkpoint.model)
    try:
        loaded = load_checkpoint(path)
    except DamagedCheckpoint:
        return "refused"
    assert_same(loaded, checkpoint)
    return "unchanged"


@settings(max_examples=100)
@given(st.randoms(), st.binary(min_size=1, max_size=600))
def test_overwritten_bytes_are_refused_unless_they_hold_nothing(saved, rng, junk):
    content = bytearray(saved[1])
    start = rng.randrange(len(content) - len(junk))
    content[start : start + len(junk)] = junk
    refused_or_unchanged(saved, content)


@given(st.randoms())
def test_one_flipped_bit_in_a_tensor_is_refused(saved, rng):
    checkpoint, content, _ = saved
    weight = checkpoint.model["decoder.layers.0.fc1.weight"].numpy().tobytes()
    flipped = bytearray(content)
    flipped[content.index(weight) + rng.randrange(len(weight))] ^= 1 << rng.randrange(8)
    assert refused_or_unchanged(saved, flipped) == "refused"


@settings(max_examples=100)
@given(st.randoms())
def test_one_flipped_bit_in_the_archives_index_is_refused_or_harmless(saved, rng):
    content = bytearray(saved[1])
    content[rng.randrange(content.index(b"PK\x01\x02"), len(content))] ^= 1 << rng.randrange(8)
    refused_or_unchanged(saved, content)


@given(st.floats(0, 1, exclude_max=True))
def test_a_file_from_before_torch_1_6_cut_anywhere_is_called_damaged(saved, share):
    _, content, path = saved
    payload = torch.load(io.BytesIO(content), weights_only=True)
    torch.save(payload, path, _use_new_zipfile_serialization=False)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(DamagedCheckpoint, match=r"model\.pt: .*damaged"):
        load_checkpoint(path)


def test_a_tensor_marked_as_a_folder_is_refused(saved):
    content = bytearray(saved[1])
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/3"))
    content[entry + 38] ^= 0x10  # The entry's attributes, which no checksum covers.
    assert refused_or_unchanged(saved, content) == "refused"


def test_the_newest_good_checkpoint_is_named_whatever_the_files_dates(tmp_path):
    names = ["checkpoint9.pt", "checkpoint_10_95.pt", "checkpoint10.pt", "checkpoint_last.pt"]
    for updates, name in enumerate(names, 1):
        write_checkpoint(tiny_checkpoint(updates), tmp_path / name)
        os.utime(tmp_path / name, (0, 1000 - updates))
    (tmp_path / "checkpoint10.pt").write_bytes((tmp_path / "checkpoint10.pt").read_bytes()[:-9])
    (tmp_path / "checkpoint_last.pt").write_bytes(b"")
    with pytest.raises(InputError, match=r"last\.pt: .*empty.\n.*_10_95\.pt, at update 2"):
        load_checkpoint(tmp_path / "checkpoint_last.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda payload: {**payload, "version": 99}, "format version 99.*\nUpgrade"),
        (lambda payload: payload["model"], "not a checkpoint of seqtrain or fairseq"),
        (lambda payload: {**payload, "progress": 3}, "missing or malformed"),
        (lambda payload: {**payload, "model": {"weight": 3}}, "missing or malformed"),
    ],
)
def test_other_torch_files_are_refused(tmp_path, change, message):
    path = tmp_path / "model.pt"
    write_checkpoint(tiny_checkpoint(), path)
    torch.save(change(torch.load(path, weights_only=True)), path)
    with pytest.raises(InputError, match=message):
        load_checkpoint(path)


def test_files_of_other_kinds_are_refused(tmp_path):
    (tmp_path / "text.pt").write_text("version https://git-lfs.example/spec/v1\n")
    with zipfile.ZipFile(tmp_path / "zip.pt", "w") as archive:
        archive.writestr("a.txt", "a")
    for name in ("text.pt", "zip.pt", "missing.pt", "."):
        with pytest.raises(InputError) as refusal:
            load_checkpoint(tmp_path / name)
        assert str(tmp_path / name) in str(refusal.value)


def test_overrides_reach_the_model_and_wrong_ones_are_named(tmp_path):
    path = tmp_path / "model.pt"
    write_checkpoint(tiny_checkpoint(), path)
    loaded = load_model(path, overrides={"max_source_positions": 7})
    assert loaded.model.options.max_source_positions == 7 and not loaded.model.training
    for overrides, message in [
        ({"max_source_position": 7}, "Did you mean 'max_source_positions'"),
        ({"max_source_positions": "7"}, "such as 1024"),
        ({"decoder_layers": 2}, "decoder.layers.1"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(path, overrides=overrides)


def test_a_model_loads_without_its_optimisers_state_being_read(saved):
    checkpoint, content, path = saved
    moment = checkpoint.optimizer.tensors["decoder.layers.0.fc1.weight"]["exp_avg"].numpy()
    path.write_bytes(content.replace(moment.tobytes(), bytes(moment.nbytes)))
    name = "decoder.layers.0.fc1.weight"
    assert torch.equal(load_model(path).model.get_parameter(name), checkpoint.model[name])
    with pytest.raises(DamagedCheckpoint):
        load_checkpoint(path)


def test_a_save_directory_stands_for_its_best_checkpoint_then_its_last_then_its_newest(tmp_path):
    names = ["checkpoint_best.pt", "checkpoint_last.pt", "checkpoint9.pt", "checkpoint_1_4.pt"]
    for updates, name in enumerate(names, 1):
        checkpoint = tiny_checkpoint(updates)
        checkpoint.progress.best_is_result = True
        write_checkpoint(checkpoint, tmp_path / name)
    for updates in (1, 2, 4, 3):
        assert load_model(tmp_path).progress.num_updates == updates
        (tmp_path / names[updates - 1]).unlink()
    with pytest.raises(InputError, match="holds no checkpoint"):
        load_model(tmp_path)
