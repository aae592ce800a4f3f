"""Training replays its passes by default, and still gives the CPU's results."""

import gc
import sys
from unittest import mock

import pytest
import torch

from seqtrain.backends.cuda_graphs import CudaGraphs
from seqtrain.backends.graph_pool import GraphPool
from seqtrain.decode.generator import SequenceGenerator
from seqtrain.errors import RunError
from seqtrain.text.dictionary import Dictionary
from seqtrain.train.trainer import Trainer
from tests.gpu.jobs import (
    assert_follows_the_cpu,
    assert_same_curve,
    fused_kernels,
    needs_gpu,
    needs_simulation,
    train,
)
from tests.optim.rig import OPTIMIZERS
from tests.support.commands import TINY, TINY_MODEL, record, seqtrain
from tests.support.corpora import make_data
from tests.support.lora import lora_job
from tests.support.multilingual import PAIRS, make_fairseq_data

pytestmark = needs_gpu

FP16_SCALE = "--fp16-init-scale 4"
PRECISIONS = {
    "fp32": "--pack",
    "fp16": f"--fp16 {FP16_SCALE}",
    "bf16": "--bf16",
    "amp": f"--amp {FP16_SCALE}",
    "memory-efficient fp16": f"--memory-efficient-fp16 {FP16_SCALE}",
    "memory-efficient bf16": "--memory-efficient-bf16",
}
# Each optimiser meets one precision in every run of the tests, and the others in an extended one.
USUAL = set(zip(OPTIMIZERS, ["amp", *(name for name in PRECISIONS if name != "amp")], strict=True))
COMBINATIONS = [
    pytest.param(*both, marks=() if both in USUAL else pytest.mark.extended)
    for both in ((optimizer, precision) for optimizer in OPTIMIZERS for precision in PRECISIONS)
]


@pytest.fixture
def without_triton(monkeypatch):
    """Its interpreter takes most of a simulated job's time. Flash attention does not need it."""
    monkeypatch.setitem(sys.modules, "seqtrain.ops.cuda.triton_ops", None)


@pytest.fixture
def passes(monkeypatch):
    """Counts the GPU's passes that run in Python, and lists the tokens of those it captures."""
    counts, forward_backward = {"eager": 0, "captured": []}, Trainer.forward_backward

    def counted(trainer, batch, *others, **options):
        if batch.labels.is_cuda and torch.cuda.is_current_stream_capturing():
            counts["captured"].append(batch.shape.padded_tokens)
        elif batch.labels.is_cuda:
            counts["eager"] += 1
        forward_backward(trainer, batch, *others, **options)

    monkeypatch.setattr(Trainer, "forward_backward", counted)
    return counts


@pytest.mark.parametrize(("optimizer", "precision"), COMBINATIONS)
def test_a_resumed_run_is_the_cpus(data, tmp_path, without_triton, passes, optimizer, precision):
    job = f"{PRECISIONS[precision]} {OPTIMIZERS[optimizer]} --lr 0.01 --max-tokens 128"
    words = [*TINY_MODEL, *job.split(), "--dropout", 0.1, "--disable-validation"]
    for folder, device, updates in (("cpu", "--cpu", 6), ("gpu", "", 3), ("gpu", "", 6)):
        flags = [*device.split(), "--distributed-world-size", 1, "--max-update", updates]
        seqtrain("train", data, *words, *flags, "--save-dir", tmp_path / folder)
    assert passes["eager"] == 2  # Each start warms up on padding.
    assert_same_curve(tmp_path / "gpu", tmp_path / "cpu")


def test_fairseqs_batches_of_several_directions_take_few_graphs(tmp_path, without_triton, passes):
    """Each epoch draws other pairs."""
    data = make_fairseq_data(tmp_path)
    job = f"--lang-pairs {PAIRS} --encoder-langtok src --decoder-langtok --bf16 --max-tokens 512"
    job += " --max-update 24"
    train(data, tmp_path / "run", job)
    assert len(record(tmp_path / "run", "epoch")) >= 3
    assert passes["eager"] == 1 and 1 < len(passes["captured"]) <= 12
    assert passes["captured"][0] == max(passes["captured"])
    assert_follows_the_cpu(data, tmp_path / "run", job)


def test_a_vocabulary_of_odd_size_is_replayed(tmp_path, passes):
    data = make_data(tmp_path, "--joined-dictionary", "--padding-factor", "1", words=13)
    assert len(Dictionary.load(data / "dict.src.txt")) == 17
    job = f"--fp16 {FP16_SCALE} --share-all-embeddings --max-update 3"
    train(data, tmp_path / "run", job)
    assert fused_kernels(tmp_path / "run")["loss"] and passes["eager"] == 1
    assert_follows_the_cpu(data, tmp_path / "run", job)


def test_passes_that_keep_the_gpu_busy_are_not_padded_for_graphs(data, tmp_path, without_triton):
    job = "--bf16 --max-tokens 100000000 --max-update 1"
    for name, flag in (("default", ""), ("forced", "--cuda-graphs")):
        train(data, tmp_path / name, f"{job} {flag}")
    assert "graphs" not in fused_kernels(tmp_path / "default")
    assert fused_kernels(tmp_path / "forced")["graphs"]


def test_padded_batches_of_many_shapes_are_not_captured(data, tmp_path):
    log = train(data, tmp_path, "--no-gpu-kernels --cuda-graphs --max-update 1").out
    assert "too many shapes" in log and "graphs" not in fused_kernels(tmp_path)


def validated(data, save_dir, *flags):
    """Return the hypotheses of each greedy validation."""
    found, decode_batches = [], SequenceGenerator.decode_batches

    def noted(generator, batches):
        decoded = list(decode_batches(generator, batches))
        found.append([best[0] for _, best in decoded])
        return decoded

    job = [*TINY, "--pack", "--max-tokens", 512, "--max-update", 3, "--no-save", "--eval-bleu"]
    job += ["--eval-bleu-args", '{"beam": 1, "max_len_b": 5}', "--validate-interval-updates", 1]
    job += ["--update-freq", 3, "--distributed-world-size", 1, "--save-dir", save_dir]
    with mock.patch.object(SequenceGenerator, "decode_batches", noted):
        seqtrain("train", data, *job, *flags)
    return found


def assert_same_hypotheses(found, expected, tolerance=1e-3):
    assert len(found) == len(expected) >= 3 and expected[0] != expected[1] != expected[2]
    for ours, theirs in zip(found, expected, strict=True):
        assert [h.tokens for h in ours] == [h.tokens for h in theirs]
        assert [h.score for h in ours] == pytest.approx([h.score for h in theirs], abs=tolerance)


@pytest.fixture(scope="module")
def validated_on_cpu(data, tmp_path_factory):
    return validated(data, tmp_path_factory.mktemp("cpu"), "--cpu")


def test_each_validation_searches_with_its_own_weights(data, tmp_path, validated_on_cpu):
    assert_same_hypotheses(validated(data, tmp_path, "--no-gpu-kernels"), validated_on_cpu)


@pytest.mark.extended
@pytest.mark.parametrize("job", ["--amp --fp16-init-scale 4", "--bf16", "LoRA"])
def test_graphs_change_no_validation_in_half_precision_or_with_adapters(data, tmp_path, job):
    flags = job.split()
    if job == "LoRA":
        data, *flags = lora_job(data, tmp_path)
        flags += ["--lr", 0.03, "--no-gpu-kernels"]
    found, expected = (
        validated(data, tmp_path / name, *flags, name)
        for name in ("--cuda-graphs", "--no-cuda-graphs")
    )
    assert_same_hypotheses(found, expected, tolerance=5e-2)


@needs_simulation
def test_a_validation_that_lacks_memory_takes_that_of_the_graphs(data, tmp_path, validated_on_cpu):
    from tests.simulated_gpu.memory import MEMORY

    search = SequenceGenerator._search

    def on_a_full_gpu(*arguments, **options):
        if options.get("graphs"):
            gc.collect()
            MEMORY.limit = MEMORY.reserved
        return search(*arguments, **options)

    def with_room(*arguments, train_step=Trainer.train_step):
        MEMORY.limit = float("inf")
        return train_step(*arguments)

    with (
        mock.patch.object(MEMORY, "limit", float("inf")),
        mock.patch.object(SequenceGenerator, "_search", on_a_full_gpu),
        mock.patch.object(Trainer, "train_step", with_room),
    ):
        found = validated(data, tmp_path, "--no-gpu-kernels")
    assert_same_hypotheses(found, validated_on_cpu)


def test_the_graphs_of_many_validations_leave_those_of_training_intact():
    """torch has 32 streams, and destroying a graph breaks the others of its stream."""
    ones = torch.ones(8, 8, device="cuda")
    training = CudaGraphs(lambda x: x @ x)
    for _ in range(40):
        assert training(ones).sum().item() == 512
        validation = GraphPool()
        validation.warm_up("step", torch.mm, (ones, ones))
        validation.capture("step", torch.mm, (ones, ones))


def test_a_step_that_cannot_be_captured_names_the_remedy():
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    graphs, ones = CudaGraphs(step), torch.ones(1, device="cuda")
    graphs(ones)
    with pytest.raises(RunError, match=r"(?s)not permitted.*--no-cuda-graphs"):
        graphs(ones)
