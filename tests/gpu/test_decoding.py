"""The search on a GPU finds the CPU's hypotheses, replays its steps, and seldom waits."""

import gc
import math
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from seqtrain.config.devices import DeviceOptions
from seqtrain.config.search import SearchOptions
from seqtrain.decode.generator import Ensemble, SequenceGenerator
from seqtrain.decode.search import Search
from seqtrain.decode.text import Source
from seqtrain.launch.start import single_backend
from tests.gpu.jobs import needs_simulation
from tests.stored.test_version_1 import CHECKPOINT
from tests.support.commands import seqtrain
from tests.support.decoding import (
    PRE_NORM,
    assert_same_lines,
    lively_checkpoint,
    lively_model,
    random_lines,
    texts,
    word_vocabulary,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

VOCABULARY = word_vocabulary(300)  # enough words for the grouped top-k
SOURCES = [
    Source(n, VOCABULARY.source.encode(line.split()), prefix=[5, 5, 5] if n == 2 else [])
    for n, line in enumerate(random_lines(6))
]
CASES = {
    "beam": ([{}], {}),
    "greedy": ([{}], {"beam": 1, "nbest": 1}),
    "rules": ([{}], {"no_repeat_ngram_size": 2, "min_len": 3, "unkpen": 1}),
    "sampling": ([{}], {"sampling": True, "sampling_topp": 0.9, "temperature": 0.7}),
    "ensemble": ([{}, PRE_NORM], {}),
    "groups": ([{}], {"diverse_beam_groups": 3}),
    "siblings": ([{}], {"diversity_rate": 0.5}),
}
WITHOUT_GRAPHS = DeviceOptions(given=frozenset({"cuda_graphs"}))
DEVICES = {"graphs": DeviceOptions(), "no graphs": WITHOUT_GRAPHS, "cpu": DeviceOptions(cpu=True)}


def generator(case, device="graphs", batch_size=3, **changes):
    architectures, flags = CASES[case]
    backend = single_backend(DEVICES[device])
    models = [
        lively_model(VOCABULARY, seed, **options).for_inference(backend.device, torch.float32)
        for seed, options in enumerate(architectures, 1)
    ]
    # Each sentence has its own limit, so they leave the batch at different steps.
    flags = {"beam": 3, "nbest": 3, "max_len_a": 1, "max_len_b": 4, **flags, **changes}
    return SequenceGenerator(models, SearchOptions(**flags), backend, None, batch_size)


def hypotheses(generator, sources=SOURCES):
    return [h for _, best in generator.decode_each(sources) for h in best]


def assert_same(found, expected):
    assert [(h.tokens, h.reached_limit) for h in found] == [
        (h.tokens, h.reached_limit) for h in expected
    ]
    assert [h.score for h in found] == pytest.approx([h.score for h in expected], abs=1e-3)


@pytest.mark.parametrize("device", ["graphs", "no graphs"])
@pytest.mark.parametrize("case", CASES)
def test_the_hypotheses_are_the_cpus(case, device):
    """With graphs, the second batch replays that of the first."""
    assert_same(hypotheses(generator(case, device)), hypotheses(generator(case, "cpu")))


@contextmanager
def noting_rows():
    """Yield the rows of each step that runs in Python."""
    rows, step = [], Ensemble.step

    def noted_step(ensemble, parents, tokens):
        rows.append(len(tokens))
        return step(ensemble, parents, tokens)

    with mock.patch.object(Ensemble, "step", noted_step):
        yield rows


def test_graphs_follow_a_search_that_drops_rows_and_outgrows_its_caches():
    """The caches first hold 32 steps. The second search replays the graphs of the first."""
    eos = VOCABULARY.source.eos
    sources = [Source(n, [4 + n, eos]) for n in range(4)]
    sources.append(Source(4, [*range(4, 13), eos], prefix=[*range(4, 33)]))
    flags = {"beam": 32, "nbest": 32, "max_len_a": 4, "max_len_b": 0, "no_repeat_ngram_size": 1}
    on_gpu, on_cpu = (generator("beam", device, 5, **flags) for device in ("graphs", "cpu"))
    expected = hypotheses(on_cpu, sources)
    assert max(len(h.tokens) for h in expected) > 36
    with noting_rows() as rows:
        for _ in range(2):
            assert_same(hypotheses(on_gpu, sources), expected)
    assert rows == [8, 8, 2, 2, 2, 2]  # Each shape is run once, and then captured.


@contextmanager
def counting():
    """Count what the searches' steps ask of the host, without the start of each batch."""
    from tests.simulated_gpu.device import GPU
    from tests.simulated_gpu.graphs import Graph

    counts, step_to_the_end, rules = Counter(), Search._step_to_the_end, Search._rules

    def note(launch, result):
        counts["launches"] += bool(counts["steps"]) and not launch.in_graph

    def noting_launches(*arguments):
        with mock.patch.object(GPU, "observers", [note]):
            step_to_the_end(*arguments)

    def counted_rules(*arguments):
        counts["steps"] += 1
        return rules(*arguments)

    waits, captures, replays = GPU.waits, Graph.captures, Graph.replays
    with mock.patch.multiple(Search, _step_to_the_end=noting_launches, _rules=counted_rules):
        yield counts
    counts.update(waits=GPU.waits - waits, captures=Graph.captures - captures)
    counts.update(replays=Graph.replays - replays, launches=Graph.replays - replays)


@needs_simulation
@pytest.mark.parametrize("case", CASES)
def test_a_step_takes_five_launches_and_one_in_four_waits(case):
    on_gpu = generator(case)
    hypotheses(on_gpu, SOURCES[:3])
    with counting() as counts:
        hypotheses(on_gpu, SOURCES[3:])
    assert counts["replays"] == counts["steps"] > 4 and counts["captures"] == 0
    assert counts["launches"] <= 5 * counts["steps"]
    assert counts["waits"] == math.ceil(counts["steps"] / 4)


@needs_simulation
def test_without_graphs_finished_sentences_leave_and_one_step_in_four_waits():
    on_gpu = generator("beam", "no graphs", len(SOURCES))
    with counting() as counts, noting_rows() as rows:
        hypotheses(on_gpu)
    assert len(rows) > 4 and rows[-1] < rows[0]
    assert counts["replays"] == 0 and counts["waits"] == math.ceil(len(rows) / 4)


def test_a_small_batch_between_two_large_ones_keeps_their_graph():
    on_gpu, on_cpu = (generator("greedy", device, 6) for device in ("graphs", "cpu"))
    batches = SOURCES, SOURCES[:1], SOURCES
    with noting_rows() as rows:
        found = [h for sources in batches for h in hypotheses(on_gpu, sources)]
    assert rows == [8, 8, 1, 1]
    assert_same(found, [h for sources in batches for h in hypotheses(on_cpu, sources)])


@needs_simulation
def test_a_search_whose_graphs_do_not_fit_runs_without_them():
    from tests.simulated_gpu.memory import MEMORY

    plain, on_gpu = generator("beam", "no graphs"), generator("beam")
    gc.collect()
    MEMORY.peak = MEMORY.reserved
    expected = hypotheses(plain, SOURCES[:3])
    with mock.patch.object(MEMORY, "limit", MEMORY.peak), counting() as counts:
        assert_same(hypotheses(on_gpu, SOURCES[:3]), expected)
    assert counts["replays"] == 0


@pytest.mark.parametrize("flags", ["--constraints unordered", "--retain-dropout"])
def test_constraints_dropout_and_alignments_are_the_cpus(tmp_path, flags):
    path = lively_checkpoint(tmp_path / "model.pt", VOCABULARY, attention_dropout=0.2)
    words = "interactive", "--path", path, "--beam", 2, "--max-len-b", 5, "--buffer-size", 2
    words += *flags.split(), "--print-alignment"
    found, expected = (
        seqtrain(*words, *device, stdin=b"w1 w2 w3\tw7 w8\tw9\nw4 w5\n").out
        for device in ([], ["--cpu"])
    )
    assert_same_lines(found, expected)
    assert texts(found, "A") == texts(expected, "A") != []


def test_matmul_precision_is_handed_to_torch():
    words = "translate", "--path", CHECKPOINT, "--beam", 1, "--max-len-b", 1
    for flags, precision in ((["--matmul-precision", "medium"], "medium"), ([], "highest")):
        seqtrain(*words, *flags, stdin=b"w1\n")
        assert torch.get_float32_matmul_precision() == precision
