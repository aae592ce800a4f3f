"""Training on XLA's CPU device, compared with the plain CPU and checked by torch_xla's counters."""

import json
import subprocess
import sys
from collections import Counter
from itertools import groupby, pairwise

import pytest
import torch

from seqtrain.checkpoint.files import load_checkpoint
from tests.support.commands import child_environment
from tests.xla.jobs import LAUNCHES, PAIRS, VALID_PAIRS, Jobs
from tests.xla.probe import Job

pytestmark = pytest.mark.slow

RUNS = [
    ("one", "plain"),
    ("one", "lengths"),
    ("one", "memory_efficient"),
    *(("one", name) for name in ("sgd", "nag", "adagrad", "adafactor", "autocast")),
    ("two", "plain"),
    ("two", "numerics"),
    ("two", "recipe"),
    ("eight", "plain"),
    ("spmd", "plain"),
    ("spmd", "masters"),
]
TOLERANCES = {"numerics": 2e-3, "memory_efficient": 2e-2, "autocast": 2e-2, "masters": 2e-2}


@pytest.fixture(scope="module")
def jobs(common):
    return Jobs(common)


def assert_same_curve(job, reference, tolerance=1e-3):
    count = len(job.curve())
    assert job.curve("num_updates") == list(range(1, count + 1))
    for key in ("ntokens", "nsentences", "lr"):
        assert job.curve(key) == reference.curve(key)[:count]
    assert job.curve() == pytest.approx(reference.curve()[:count], abs=tolerance)
    assert job.curve("gnorm") == pytest.approx(reference.curve("gnorm")[:count], rel=10 * tolerance)
    expected = {entry["num_updates"]: entry["loss"] for entry in reference.record("valid")}
    shared = [entry for entry in job.record("valid") if entry["num_updates"] in expected]
    assert len(shared) >= 2
    for entry in shared:
        assert entry["loss"] == pytest.approx(expected[entry["num_updates"]], abs=tolerance)


@pytest.mark.parametrize(("launch", "name"), RUNS)
def test_the_curve_is_the_cpus(jobs, launch, name):
    job, reference = jobs.launch(launch)[name], jobs.cpu(name)
    assert len(job.curve()) == (8 if launch == "eight" else len(reference.curve()))
    assert_same_curve(job, reference, TOLERANCES.get(name, 1e-3))
    (run,) = job.record("run")  # Only one worker writes the metrics file.
    assert run["backend"] == ("spmd" if launch == "spmd" else "xla")
    assert run["world_size"] == LAUNCHES[launch]


def test_the_ending_has_the_cpus_scores(jobs):
    both = jobs.launch("two")["recipe"], jobs.cpu("recipe")
    found, expected = (job.record("result")[0]["scores"] for job in both)
    assert [entry["subset"] for entry in found] == ["valid", "test"]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["pairs"], ours["copy_scores"]) == (theirs["pairs"], theirs["copy_scores"])
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=0.5)


@pytest.mark.parametrize(("launch", "name"), RUNS)
def test_nothing_compiles_after_the_first_epoch_and_nothing_falls_back(jobs, launch, name):
    job = jobs.launch(launch)[name]
    first, *later = (entry["compiles"] for entry in job.record("epoch"))
    if launch == "spmd":  # its first save gathers the shards, which takes graphs of its own
        first, *later = later
    assert later and set(later) == {first}
    for_ending = 2 if name == "recipe" else 0  # The test text gets a wider beam.
    for notes in job.notes:
        assert notes["compiles"] == first + for_ending and notes["own_compiles"] > 0
        assert notes["fallbacks"] == []


@pytest.mark.parametrize(("launch", "name"), RUNS)
def test_the_host_reads_nothing_within_an_epoch(jobs, launch, name):
    job = jobs.launch(launch)[name]
    epochs = len(job.record("epoch"))
    for notes in job.notes:
        assert len(notes["reads"]) >= 3 * epochs
        # The count rises at each epoch's end, and where skips make the last update uncertain.
        stretches = [len(list(steps)) for _, steps in groupby(notes["reads"])]
        per_epoch = stretches[0]
        assert per_epoch >= 3 and len(stretches) == epochs


@pytest.mark.parametrize(("launch", "name"), [*RUNS, ("one", "deep")])
def test_a_steady_update_traces_nothing(jobs, launch, name):
    """One trace of a single layer's batch takes over 500 calls, and `deep` has twelve layers."""
    for notes in jobs.launch(launch)[name].notes:
        updates = pairwise(zip(notes["reads"], notes["calls"], strict=True))
        # Skip the updates that follow a validation or a save. The counters are per process.
        calls = [after - before for (reads, before), (same, after) in updates if reads == same]
        assert len(calls) >= 3 and max(calls) <= 100


@pytest.mark.parametrize(("launch", "name"), [*RUNS, ("one", "golden")])
def test_no_graph_has_a_64_bit_array_or_a_dense_gather(jobs, launch, name):
    assert jobs.launch(launch)[name].notes[0]["unfit"] == []


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_resumed_run_is_the_uninterrupted_one_bit_for_bit(jobs, launch):
    resumed, whole = (jobs.launch(launch)[name] for name in ("continued", "plain"))
    assert [run["num_updates"] for run in resumed.record("run")] == [0, 6]
    assert resumed.curve() == whole.curve()
    ours, expected = (load_checkpoint(str(job.checkpoint)) for job in (resumed, whole))
    torch.testing.assert_close(ours.model, expected.model, atol=0, rtol=0)
    torch.testing.assert_close(ours.optimizer.tensors, expected.optimizer.tensors, atol=0, rtol=0)


@pytest.mark.parametrize("launch", ["one", "eight", "spmd"])
def test_the_curve_is_the_golden_one(jobs, launch):
    """tests/parity/test_backends.py runs this job, with the same gate, on two replicas."""
    job = jobs.launch(launch)["golden"]
    (gate,) = job.record("result")[0]["gates"]
    assert (gate["gate"], gate["passed"], len(job.curve())) == ("golden", True, 100)


def test_one_shape_takes_few_graphs_and_they_reuse_their_buffers(jobs):
    for launch, most in (("one", 5), ("two", 8), ("eight", 8)):
        notes = jobs.launch(launch)["plain"].notes[0]
        assert notes["own_compiles"] <= most
        assert (
            notes["most_reused_buffers"] >= notes["trained"] + 3 * notes["stacks"]
        )  # sum, moments


def test_a_deeper_model_adds_only_its_weights_to_what_an_update_hands_back(jobs):
    """The host's time per update grows with the number of outputs."""
    deep, plain = (jobs.launch("one")[name].notes[0] for name in ("deep", "plain"))
    assert deep["trained"] > 250 and deep["stacks"] == plain["stacks"]
    others = [sum(g["outputs"] for g in n["graphs"].values()) - n["trained"] for n in (deep, plain)]
    assert others[0] == others[1] < 50


def test_lengths_up_to_200_take_the_shapes_of_the_warm_up(jobs):
    job = jobs.launch("one")["lengths"]
    batches = {kind: graph for kind, graph in job.notes[0]["graphs"].items() if kind != "update"}
    assert len(batches) == 2 and len(set(job.curve("lr"))) > 5
    assert all(graph["first_after"] == 0 for graph in batches.values())
    assert all(graph["barriers"] for graph in batches.values())  # --checkpoint-activations


@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_pair_counts_once_and_reaches_one_worker(jobs, launch):
    job = jobs.launch(launch)["plain"]
    epochs = job.record("epoch")
    assert {entry["nsentences"] for entry in epochs} == {PAIRS}
    assert {entry["nsentences"] for entry in job.record("valid")} == {VALID_PAIRS}
    assert len(job.notes) == (1 if launch == "spmd" else LAUNCHES[launch])
    seen = Counter(number for notes in job.notes for number in notes["sentences"])
    assert seen == dict.fromkeys(range(PAIRS), len(epochs))


@pytest.mark.parametrize(("launch", "name"), [("two", "numerics"), ("eight", "plain")])
def test_batches_hold_no_collective_and_all_replicas_sum_and_update_alike(jobs, launch, name):
    replicas = jobs.launch(launch)[name].notes
    for notes in replicas:
        graphs = [graph for kind, graph in notes["graphs"].items() if kind != "update"]
        assert graphs and not any(graph["collectives"] for graph in graphs)
        assert notes["tpu_sum"]["collectives"] == notes["tpu_sum"]["pinned"] == 1
    assert len({notes["tpu_sum"]["digest"] for notes in replicas}) == 1
    assert len({notes["graphs"]["update"]["digest"] for notes in replicas}) == 1


def test_fp16_skips_the_steps_that_the_cpu_skips_and_sums_in_fp32(jobs):
    job, reference = jobs.launch("two")["numerics"], jobs.cpu("numerics")
    assert len(job.curve()) == 20 and job.curve("skipped")[0] > 0
    for key in ("skipped", "loss_scale"):
        assert job.curve(key) == reference.curve(key)
    formats = job.notes[0]["formats"]
    assert "torch.float16" in formats["parameters"]
    assert formats["sums"] == formats["values"] == ["torch.float32"]


def test_spmd_keeps_the_moving_average_of_its_sharded_masters(jobs):
    both = jobs.launch("spmd")["masters"], jobs.cpu("masters")
    ours, expected = (load_checkpoint(str(job.checkpoint)) for job in both)
    name = "decoder.layers.0.fc1.weight"
    lag, expected_lag = (saved.ema[name] - saved.model[name] for saved in (ours, expected))
    assert (lag - expected_lag).norm() < 0.2 * expected_lag.norm()


def test_the_moving_average_and_the_scores_are_the_cpus(jobs):
    both = jobs.launch("two")["recipe"], jobs.cpu("recipe")
    ours, expected = (load_checkpoint(str(job.checkpoint)) for job in both)
    name = "decoder.layers.0.fc1.weight"
    torch.testing.assert_close(ours.ema[name], expected.ema[name], atol=1e-4, rtol=0)
    assert (ours.ema[name] - ours.model[name]).abs().max() > 3e-4
    scores, expected_scores = ([entry["chrf"] for entry in job.record("valid")] for job in both)
    assert scores == pytest.approx(expected_scores) and any(scores)


def test_spmd_shards_the_optimisers_state_and_keeps_the_model_whole(jobs):
    (notes,) = jobs.launch("spmd")["plain"].notes
    assert notes["shardings"]["parameters"] == ["{replicated}"]
    assert len(notes["shardings"]["states"]) == 2 * notes["stacks"]
    assert all("devices=[1," in spec for spec in notes["shardings"]["states"])
    assert notes["host_sum"] == [3, 4]


@pytest.mark.parametrize("launch", ["two", "spmd"])
def test_a_run_moves_from_the_cpu_to_xla_and_back_in_mid_epoch(jobs, launch, tmp_path):
    moved = jobs.launch(launch)["resumed"]
    flags = jobs.plain("unused", 1).flags
    back = Job(tmp_path / "run", [*flags, "--save-dir", tmp_path / "run"]).after(moved).on_cpu()
    starts = [(run["world_size"], run["num_updates"]) for run in back.record("run")]
    assert starts == [(1, 0), (LAUNCHES[launch], 6), (1, 10)]
    assert len(back.curve()) == 20
    assert_same_curve(back, jobs.cpu("plain"))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_shared_embeddings_stay_one_tensor(jobs, launch):
    job = jobs.launch(launch)["plain"]
    assert {notes["tables"] for notes in job.notes} == {1}
    model = torch.load(job.checkpoint, weights_only=True)["model"]
    for name in ("decoder.embed_tokens.weight", "decoder.output_projection.weight"):
        assert torch.equal(model[name], model["encoder.embed_tokens.weight"])


def test_the_checkpoint_gives_the_same_loss_without_torch_xla(jobs, tmp_path):
    job, record = jobs.launch("two")["plain"], tmp_path / "record.jsonl"
    program = "import runpy, sys; sys.modules['torch_xla'] = None"
    program += "; runpy.run_module('seqtrain', run_name='__main__')"
    words = ["validate", jobs.data, "--path", job.checkpoint, "--cpu", "--metrics-file", record]
    subprocess.run([sys.executable, "-c", program, *words], env=child_environment(), check=True)
    (found,) = (e for e in map(json.loads, record.read_text().splitlines()) if e["kind"] == "valid")
    assert found["loss"] == pytest.approx(job.record("valid")[-1]["loss"], abs=1e-4)
