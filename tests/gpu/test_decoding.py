"""The search on a GPU finds the CPU's hypotheses, and waits for the device only every few steps."""

import math
import sys
from unittest import mock

import pytest
import torch

from seqtrain.config.devices import DeviceOptions
from seqtrain.config.search import SearchOptions
from seqtrain.decode.generator import Ensemble, SequenceGenerator
from seqtrain.decode.text import Source
from seqtrain.launch.start import single_backend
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


def generator(case, *, cpu):
    architectures, flags = CASES[case]
    backend = single_backend(DeviceOptions(cpu=cpu))
    models = [
        lively_model(VOCABULARY, seed, **options).for_inference(backend.device, torch.float32)
        for seed, options in enumerate(architectures, 1)
    ]
    # Each sentence has its own limit, so they leave the batch at different steps.
    options = SearchOptions(**{"beam": 3, "nbest": 3, "max_len_a": 1, "max_len_b": 4, **flags})
    return SequenceGenerator(models, options, backend, None, len(SOURCES))


@pytest.mark.parametrize("case", CASES)
def test_the_hypotheses_are_the_cpus(case):
    found, expected = (
        [h for _, best in generator(case, cpu=cpu).decode_each(SOURCES) for h in best]
        for cpu in (False, True)
    )
    assert [(h.tokens, h.reached_limit) for h in found] == [
        (h.tokens, h.reached_limit) for h in expected
    ]
    assert [h.score for h in found] == pytest.approx([h.score for h in expected], abs=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_the_host_waits_once_in_four_steps(case):
    simulation = sys.modules.get("tests.simulated_gpu.device")
    if simulation is None:
        pytest.skip("only the simulated device counts waits")
    on_gpu, rows, step = generator(case, cpu=False), [], Ensemble.step

    def noted_step(ensemble, parents, tokens):
        rows.append(len(tokens))
        return step(ensemble, parents, tokens)

    before = simulation.GPU.waits
    with mock.patch.object(Ensemble, "step", noted_step):
        list(on_gpu.decode_each(SOURCES))
    assert len(rows) > 4 and rows[-1] < rows[0]  # so finished sentences have left the batch
    assert simulation.GPU.waits - before == math.ceil(len(rows) / 4)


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
