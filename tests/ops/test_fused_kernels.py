import pytest
import torch

from seqtrain.ops.fused_kernels import FusedKernels, Mismatch, require_agreement


def test_a_fault_on_another_worker_turns_the_kernel_off_here_too(caplog):
    kernels = FusedKernels(lambda own: [own, None, "RuntimeError: no kernel image"])
    assert not kernels.admit("norm", lambda: None)
    assert "norm" not in kernels and kernels.outcomes == {"norm": False}
    assert "rank 2" in caplog.text and "no kernel image" in caplog.text


def test_a_kernel_is_on_while_it_is_checked_and_is_checked_once():
    kernels, seen = FusedKernels(), []
    for _ in range(2):
        assert kernels.admit("loss", lambda: seen.append("loss" in kernels))
    assert seen == [True]


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1.1])
def test_one_wrong_element_is_a_mismatch(fault):
    found = torch.ones(10_000).index_fill(0, torch.tensor(7), fault)
    with pytest.raises(Mismatch):
        require_agreement([found], [torch.ones(10_000)], torch.bfloat16)


def test_a_variant_must_be_offered_by_all_workers_and_pass_on_all(caplog):
    def gather(own):
        return [own, ["ours", "wrong", "last"] if isinstance(own, list) else None]

    def check():
        assert "attention" in kernels and kernels.chosen["attention"] != "wrong"

    kernels = FusedKernels(gather)
    kernels.admit_variants("attention", ["only here", "ours", "last", "wrong"], check)
    assert "attention" in kernels and kernels.variants == {"attention": ["ours", "last"]}
    assert kernels.chosen == {"attention": "ours"}
    assert "the wrong kernel for attention fails" in caplog.text and "attention" in kernels.faults
