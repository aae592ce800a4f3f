"""LoRA under replay, on two replicas."""

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from tests.support.lora import lora_job
from tests.xla.probe import Job, on_xla

pytestmark = pytest.mark.slow


def test_it_follows_the_cpu_resumes_exactly_and_keeps_to_its_graphs(data, tmp_path):
    words = *lora_job(data, tmp_path), "--input_shapes", "24x16", "--max-epoch", 2
    words += "--bf16", "--checkpoint-activations", "--lr", 0.02

    def job(name, *flags):
        return Job.of(tmp_path / name, *words, *flags, model=[])

    cpu, whole, split = job("cpu", "--update-freq", 2).on_cpu(), job("whole"), job("split")
    jobs = {"whole": whole, "stopped": job("split", "--stop-at-update", 3), "continued": split}
    on_xla(jobs, "--num_cores", 2)

    assert whole.curve() == pytest.approx(cpu.curve(), abs=2e-2)
    assert whole.curve("gnorm") == pytest.approx(cpu.curve("gnorm"), rel=0.1)
    found, expected = ([entry["loss"] for entry in run.record("valid")] for run in (whole, cpu))
    assert found == pytest.approx(expected, abs=2e-2) and found[-1] < found[0] - 0.2
    assert len({entry["compiles"] for entry in whole.record("epoch")}) == 1
    assert whole.notes[0]["fallbacks"] == whole.notes[0]["unfit"] == []
    resumed, uninterrupted = (load_checkpoint(run.checkpoint).model for run in (split, whole))
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
    assert resumed["decoder.layers.0.fc1.weight"].dtype == torch.bfloat16
