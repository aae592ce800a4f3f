"""Several directions on XLA: each epoch draws other pairs, and nothing compiles again."""

import pytest

from tests.support.multilingual import PAIRS, make_fairseq_data
from tests.xla.probe import DROPOUT, Job, on_xla

pytestmark = pytest.mark.slow

SAMPLED = ["--lang-pairs", PAIRS, *DROPOUT, "--max-tokens", 256, "--max-epoch", 3]
JOBS = {
    "packed": [*SAMPLED, "--pack", "--encoder-langtok", "src", "--decoder-langtok"],
    "padded": [*SAMPLED, "--max-shapes", 1, "--sampling-method", "uniform"],
}


def test_the_curve_is_the_cpus_with_the_graphs_of_the_first_epoch(tmp_path):
    data = make_fairseq_data(tmp_path)
    jobs = {name: Job.of(tmp_path / name, data, *flags) for name, flags in JOBS.items()}
    for name, job in on_xla(jobs, "--num_cores", 1).items():
        reference = Job.of(tmp_path / f"cpu-{name}", data, *JOBS[name]).on_cpu()
        assert job.curve() == pytest.approx(reference.curve(), abs=1e-3)
        found, expected = ([e["loss"] for e in each.record("valid")] for each in (job, reference))
        assert len(found) == 3 * 4 and found == pytest.approx(expected, abs=1e-3)
        first, *later = (entry["compiles"] for entry in job.record("epoch"))
        assert later == [first, first] and job.notes[0]["fallbacks"] == []
