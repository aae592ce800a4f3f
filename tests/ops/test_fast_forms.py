import pytest
import torch

from seqtrain.ops.fast_forms import FastForms, Mismatch, require_agreement


def test_a_fault_on_another_worker_turns_the_form_off_here_too(caplog):
    forms = FastForms(lambda own: [own, None, "RuntimeError: no kernel image"])
    assert not forms.admit("norm", lambda: None)
    assert "norm" not in forms and forms.outcomes == {"norm": False}
    assert "rank 2" in caplog.text and "no kernel image" in caplog.text


def test_a_form_is_on_while_it_is_checked_and_is_checked_once():
    forms, seen = FastForms(), []
    for _ in range(2):
        assert forms.admit("loss", lambda: seen.append("loss" in forms))
    assert seen == [True]


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1.1])
def test_one_wrong_element_is_a_mismatch(fault):
    found = torch.ones(10_000).index_fill(0, torch.tensor(7), fault)
    with pytest.raises(Mismatch):
        require_agreement([found], [torch.ones(10_000)], torch.bfloat16)
