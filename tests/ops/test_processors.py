"""The matrix products that other processors get, whichever processor this is."""

import pytest
import torch

from seqtrain.backends import cpu
from seqtrain.ops.cpu import torch_ops
from tests.support.commands import TINY, curve, seqtrain

JOB = (*TINY, "--cpu", "--pack", "--max-tokens", 128, "--max-update", 6, "--dropout", 0.1)


def curves_with_and_without(feature, data, folder, monkeypatch, *flags):
    for present in (True, False):
        monkeypatch.setattr(torch_ops, feature, lambda present=present: present)
        seqtrain("train", data, *JOB, *flags, "--save-dir", folder / str(present))
        generate = ("--path", folder / str(present) / "checkpoint_last.pt", "--max-len-b", 3)
        seqtrain("generate", data, "--cpu", "--quiet", *generate)
        yield curve(folder / str(present)) + curve(folder / str(present), "gnorm")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("flags", [(), ("--no-c-kernels", "--rdrop-alpha", 1), ("--fp16",)])
def test_onednn_gives_the_same_curve(data, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(torch_ops, "_SMALL_PRODUCT", 0)
    onednn, default = curves_with_and_without("prefers_onednn", data, tmp_path, monkeypatch, *flags)
    assert onednn == pytest.approx(default, rel=1e-2 if "--fp16" in flags else 1e-4)


def test_bf16_products_agree_with_widened_ones(data, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "has_fast_bf16", lambda: True)
    flags = ("--precision", "auto", "--optimizer", "muon")
    real, widened = curves_with_and_without("has_fast_bf16", data, tmp_path, monkeypatch, *flags)
    assert real == pytest.approx(widened, rel=2e-2)
