"""A GPU whose memory runs out, outside and inside the capture of a graph."""

import gc
import math

import pytest
import torch

from seqtrain.backends.cuda_graphs import CudaGraphs
from seqtrain.train.criterions.cross_entropy import CrossEntropy
from tests.gpu.jobs import assert_follows_the_cpu, needs_simulation, train

pytestmark = needs_simulation

JOB = "--pack --max-tokens 2048 --max-update 4"
ROW_BYTES = 4096


@pytest.fixture
def memory():
    """Only the product's own calls collect garbage, as in a job that has allocated little."""
    from tests.simulated_gpu.memory import MEMORY

    gc.collect()
    gc.disable()
    MEMORY.peak = MEMORY.reserved
    yield MEMORY
    MEMORY.limit = math.inf
    gc.enable()


def leave_errors_in_cycles(monkeypatch):
    """Python 3.12 leaves the error in such a cycle by itself. This does it on every Python."""
    call = CrossEntropy.__call__

    def keeping_the_error(*arguments):
        try:
            return call(*arguments)
        except torch.OutOfMemoryError as error:
            kept = error  # noqa: F841
            raise

    monkeypatch.setattr(CrossEntropy, "__call__", keeping_the_error)


@pytest.mark.parametrize("graphs", ["--no-cuda-graphs", "--cuda-graphs"])
def test_a_batch_that_half_fits_is_split_once(data, tmp_path, memory, monkeypatch, graphs):
    job, before = f"{JOB} --no-gpu-kernels", memory.reserved
    train(data, tmp_path / "whole", f"{job} --no-cuda-graphs --max-update 1")
    gc.collect()
    memory.limit = before + 0.7 * (memory.peak - before)
    leave_errors_in_cycles(monkeypatch)
    log = train(data, tmp_path / "split", f"{job} {graphs}").out
    assert log.count("batch ran out of memory") == 1
    assert_follows_the_cpu(data, tmp_path / "split", JOB)


class Summing:
    """A step that adds up its inputs, and needs two temporary tensors of their size."""

    def __init__(self):
        self.total = torch.zeros((), device="cuda")
        self.graphs, self.expected = CudaGraphs(self.step), 0

    def step(self, x):
        self.total.add_((x.expand(-1, ROW_BYTES // 4) * 2 + 1).sum())

    def run(self, *sizes):
        for rows in sizes:
            self.graphs(torch.ones(rows, 1, device="cuda"))
            self.expected += 3 * rows * ROW_BYTES // 4
        assert self.total.item() == self.expected


def replays_of(run):
    from tests.simulated_gpu.graphs import Graph

    before = Graph.replays
    run()
    return Graph.replays - before


@pytest.mark.parametrize(
    "sizes", [(100, 10, 70, 80, 90, 100), (10, 10, 70, 80, 90, 100, 100, 100, 70)], ids=str
)
def test_graphs_need_only_the_memory_of_the_largest(memory, sizes):
    summing, before = Summing(), memory.reserved
    summing.run(*sizes)
    assert memory.peak - before < 2.1 * 100 * ROW_BYTES
    assert replays_of(lambda: summing.run(70, 80, 90, 100)) == 4


class Greedy(Summing):
    """With 10 rows, it needs one large block that the graph of 100 rows does not have."""

    def step(self, x):
        if len(x) == 10:
            x.new_zeros(150 * ROW_BYTES // 4)
        super().step(x)


def test_a_failed_capture_drops_all_graphs_and_they_are_captured_again(memory):
    greedy = Greedy()
    memory.limit = memory.reserved + 260 * ROW_BYTES
    assert replays_of(lambda: greedy.run(100, 100, 50)) == 2
    assert replays_of(lambda: greedy.run(10)) == 0
    assert replays_of(lambda: greedy.run(100, 50)) == 2


def test_graphs_that_keep_failing_give_way_to_plain_steps(memory):
    greedy = Greedy()
    memory.limit = memory.reserved + 260 * ROW_BYTES
    greedy.run(100, 100, 10, 100, 10)
    assert replays_of(lambda: greedy.run(100, 100, 100, 10)) == 0


def test_no_graph_is_collected_during_a_capture():
    earlier = [Summing()]
    earlier[0].run(1, 1, 1)

    class Littering(Summing):
        def step(self, x):
            if torch.cuda.is_current_stream_capturing():
                earlier.clear()  # It is in a cycle with its graphs, as a Trainer is.
                if gc.isenabled():
                    gc.collect()  # Python may do this at any allocation.
            super().step(x)

    Littering().run(1, 1, 1)
    assert gc.isenabled()
