"""What can be known of the GPU's step without a GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch._inductor.exc import TritonMissing

from seqtrain.ops import compiled
from seqtrain.ops.cuda.torch_ops import CudaOps
from seqtrain.ops.reference import Ops
from tests.support.commands import TINY, curve, record, seqtrain
from tests.train.jobs import assert_same_weights, train

JOB = (*TINY, "--cpu", "--pack", "--max-tokens", 256, "--dropout", 0.1, "--max-epoch", 2)


def compiled_and_plain(data, folder, *flags):
    torch.compiler.reset()
    compiled._compiled.cache_clear()
    seqtrain("train", data, *JOB, *flags, "--save-dir", folder / "compiled", "--compile")
    seqtrain("train", data, *JOB, *flags, "--save-dir", folder / "plain")
    assert curve(folder / "compiled") == pytest.approx(curve(folder / "plain"), abs=1e-3)
    return {entry["compiles"] for entry in record(folder / "compiled", "train")}


@pytest.mark.slow
def test_three_whole_graphs_serve_every_update(data, tmp_path):
    """A graph break would be an error. The graphs: an encoder layer, a decoder layer, the loss."""
    deep = ("--encoder-layers", 2, "--decoder-layers", 2, "--decoder-normalize-before")
    noisy = ("--attention-dropout", 0.1, "--activation-dropout", 0.1, "--rdrop-alpha", 1)
    with mock.patch("torch.compile", partial(torch.compile, backend="aot_eager")):
        assert compiled_and_plain(data, tmp_path, *deep, *noisy) == {3}


@pytest.mark.parametrize("direction", ["fw_compiler", "bw_compiler"])
def test_a_graph_that_cannot_be_compiled_names_the_remedy(data, tmp_path, direction):
    def lacks_triton(*_):
        raise TritonMissing(None)

    torch.compiler.reset()
    compiled._compiled.cache_clear()
    compilers = {"fw_compiler": nop, "bw_compiler": nop, direction: lacks_triton}
    with mock.patch("torch.compile", partial(torch.compile, backend=aot_autograd(**compilers))):
        failed = seqtrain("train", data, *JOB, "--compile", "--save-dir", tmp_path, status=4)
    compiled._compiled.cache_clear()
    assert "triton" in failed.err and "leave out --compile" in failed.err


@pytest.fixture
def fused_dropout(monkeypatch):
    """The CPU takes a GPU's operations."""
    monkeypatch.setattr("seqtrain.backends.cpu.COps", CudaOps)
    return "--cpu --attention-dropout 0.5"


def test_a_recomputed_layer_drops_what_it_dropped_before(data, tmp_path, fused_dropout):
    train(data, tmp_path / "again", f"{fused_dropout} --max-update 2 --checkpoint-activations")
    with mock.patch.object(Ops, "recompute", lambda _, layer, x: layer(x)):
        train(data, tmp_path / "kept", f"{fused_dropout} --max-update 2 --checkpoint-activations")
    assert_same_weights(tmp_path / "kept", tmp_path / "again")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--cpu", "--pack", "--cuda-graphs"), "needs a GPU"),
        (("--pack", "--cuda-graphs", "--sparse-embed-grad"), "--sparse-embed-grad"),
        (("--tpu", "--compile"), "XLA"),
        (("--tpu", "--bf16-gradient-exchange"), "XLA"),
    ],
)
def test_refusals(data, tmp_path, flags, cause):
    job = ("train", data, *TINY, "--max-tokens", 256, "--save-dir", tmp_path, *flags)
    assert cause in seqtrain(*job, status=2).err
    assert not list(tmp_path.iterdir())
