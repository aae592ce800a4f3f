"""LoRA: what it trains and stores, and that its checkpoints serve as any other."""

import pytest
import torch
import torch.nn.functional as F

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.model.state import ALL_EMBEDDINGS
from tests.support.commands import ADAM, curve, record, seqtrain
from tests.support.lora import with_more_words
from tests.train.jobs import assert_same_weights, checkpoint, train, weights

LORA = "--lora-rank 4 --lora-alpha 12"
TIED = "--share-all-embeddings"


def tune(data, base, save_dir, flags, status=0):
    words = [*ADAM, "--batch-size", 40, "--finetune-from-model", base / "checkpoint_last.pt"]
    return seqtrain("train", data, *words, "--save-dir", save_dir, *flags.split(), status=status)


def valid_loss(data, model, folder):
    seqtrain("validate", data, "--path", model, "--metrics-file", folder / "metrics.jsonl")
    return record(folder, "valid")[-1]["loss"]


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train(data, folder, f"--max-update 5 {TIED}")
    return folder


@pytest.fixture(scope="module")
def tuned(data, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    tune(data, base, folder, f"{LORA} --max-update 10 --validate-at-start")
    return folder


@pytest.fixture(scope="module")
def more_words(data, tmp_path_factory):
    return with_more_words(data, tmp_path_factory.mktemp("more"))


def test_it_starts_as_the_model_and_trains_only_the_adapters(base, tuned):
    first, *_, last = (entry["loss"] for entry in record(tuned, "valid"))
    assert first == pytest.approx(record(base, "valid")[-1]["loss"], rel=1e-6)
    assert last < first - 0.05
    before, after = weights(base), weights(tuned)
    assert all(torch.equal(before[key], after[key]) for key in before)
    adapters = after.keys() - before.keys()
    assert len(adapters) == 2 * (6 + 10)  # the matrices of an encoder and a decoder layer
    assert checkpoint(tuned)["optimizer"]["tensors"].keys() == adapters


def test_an_export_has_the_sum_that_the_paper_gives_and_the_loss_of_the_run(data, tuned, tmp_path):
    seqtrain("export", "--path", tuned, "--format", "fairseq", "--output", tmp_path / "plain.pt")
    plain, stored = load_checkpoint(tmp_path / "plain.pt").model, weights(tuned)
    assert not any("lora" in key for key in plain)
    for name in (key.removesuffix(".lora_a") for key in stored if key.endswith(".lora_a")):
        change = stored[f"{name}.lora_b"] @ stored[f"{name}.lora_a"] * 12 / 4
        assert change.any()
        torch.testing.assert_close(plain[f"{name}.weight"], stored[f"{name}.weight"] + change)
    expected = record(tuned, "valid")[-1]["loss"]
    for model in (tuned, tmp_path / "plain.pt"):
        assert valid_loss(data, model, tmp_path) == pytest.approx(expected, rel=1e-5)


def test_validation_bleu_in_training_is_that_of_the_checkpoint(data, base, tmp_path):
    bleu = '--validate-interval 99 --eval-bleu --eval-bleu-args {"beam":2,"max_len_b":9}'
    tune(data, base, tmp_path, f"{LORA} {bleu} --max-update 40 --lr 0.02")
    tune(data, tmp_path, tmp_path / "merged", f"{bleu} --max-update 1 --validate-at-start")
    adapted, merged = record(tmp_path, "valid")[-1], record(tmp_path / "merged", "valid")[0]
    assert adapted["bleu"] == merged["bleu"] > 0


@pytest.mark.parametrize("flags", ["", "--bf16 --store-ema --checkpoint-activations"])
def test_it_resumes_exactly_also_without_the_base(more_words, base, tmp_path, flags):
    flags += f" {LORA} --max-update 7"
    tune(more_words, base, tmp_path / "whole", flags)
    (tmp_path / "checkpoint_last.pt").write_bytes((base / "checkpoint_last.pt").read_bytes())
    tune(more_words, tmp_path, tmp_path / "split", f"{flags} --stop-at-update 3")
    (tmp_path / "checkpoint_last.pt").unlink()
    tune(more_words, tmp_path, tmp_path / "split", flags)
    assert curve(tmp_path / "split") == curve(tmp_path / "whole")
    assert_same_weights(tmp_path / "split", tmp_path / "whole")
    frozen = torch.bfloat16 if "--bf16" in flags else torch.float32
    for key, tensor in weights(tmp_path / "split").items():
        if key.endswith(("weight", "bias", "lora_a", "lora_b")):
            assert tensor.dtype == (torch.float32 if "lora" in key else frozen)


@pytest.mark.parametrize(("sharing", "flags"), [(TIED, "--rdrop-alpha 1"), ("", "")])
def test_new_tokens_rows_get_the_step_that_they_get_without_lora(
    data, more_words, tmp_path, sharing, flags
):
    train(data, tmp_path, f"--max-update 2 {sharing}")
    job = "train", more_words, "--finetune-from-model", tmp_path, "--batch-size", 200
    job += "--optimizer", "sgd", "--max-update", 1, *flags.split()
    for name, more in (("still", "--lr 0"), ("full", "--lr 1"), ("lora", f"--lr 1 {LORA}")):
        seqtrain(*job, "--save-dir", tmp_path / name, *more.split())
    merged = load_checkpoint(tmp_path / "lora", "weights").model
    for key in ALL_EMBEDDINGS:
        still, full = (weights(tmp_path / name)[key] for name in ("still", "full"))
        assert torch.equal(merged[key][:-3], still[:-3])
        assert (full - still)[-3:].abs().max() > 1e-3
        torch.testing.assert_close(merged[key][-3:], full[-3:])
    expected = record(tmp_path / "lora", "valid")[-1]["loss"]
    (tmp_path / "out").mkdir()
    assert valid_loss(more_words, tmp_path / "lora", tmp_path / "out") == pytest.approx(
        expected, 1e-5
    )


def test_an_adapters_gradient_follows_from_that_of_its_matrix(data, base, tmp_path):
    """With B = 0, dB = scale * dW A^T. Only some of the fused projections have an adapter."""
    job = "train", data, "--finetune-from-model", base, "--batch-size", 200, "--optimizer", "sgd"
    job += "--lr", 1, "--max-update", 1, "--save-dir"
    seqtrain(*job, tmp_path / "full")
    seqtrain(*job, tmp_path / "lora", "--lora-rank", 2, "--lora-targets", "v_proj", "decoder.*.q_*")
    before, full, lora = weights(base), weights(tmp_path / "full"), weights(tmp_path / "lora")
    adapted = [key.removesuffix(".lora_b") for key in lora if key.endswith(".lora_b")]
    assert len(adapted) == 3 + 2
    for name in adapted:
        step = full[f"{name}.weight"] - before[f"{name}.weight"]
        expected = 2 * F.linear(step, lora[f"{name}.lora_a"])
        torch.testing.assert_close(lora[f"{name}.lora_b"], expected, atol=1e-6, rtol=1e-3)


def test_averaging_and_further_fine_tuning_take_the_merged_weights(data, tuned, tmp_path):
    inputs = [tuned / f"checkpoint{epoch}.pt" for epoch in (1, 2)]
    seqtrain("average", "--inputs", *inputs, "--output", tmp_path / "mean.pt")
    one, two = (load_checkpoint(path, "weights").model for path in inputs)
    mean = {key: (one[key] + two[key]) / 2 for key in one}
    torch.testing.assert_close(load_checkpoint(tmp_path / "mean.pt").model, mean)
    tune(data, tuned, tmp_path / "again", "--lora-rank 1 --max-update 1 --validate-at-start")
    expected = record(tuned, "valid")[-1]["loss"]
    assert record(tmp_path / "again", "valid")[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4 --lora-targets query", "'query' matches no matrix"),
        ("--lora-alpha 4", "needs --lora-rank"),
        ("--lora-rank 4 --freeze *.lora_*", "nothing to train"),
    ],
)
def test_what_cannot_work_is_refused(data, base, tmp_path, flags, message):
    assert message in tune(data, base, tmp_path, f"--max-update 1 {flags}", status=2).err


def test_it_needs_a_model_and_a_run_keeps_its_adapters(data, base, tuned, tmp_path):
    assert "--finetune-from-model" in train(data, tmp_path, f"{LORA} --max-update 1", status=2).err
    for flags, change in (("", "--lora-rank 4 -> 0"), ("--lora-rank 4", "--lora-alpha 12.0 ->")):
        assert change in tune(data, base, tuned, f"--max-update 20 {flags}", status=2).err
