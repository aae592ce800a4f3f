"""Decoding on the XLA device: the CPU's results, from few graphs, with no fallback to the host."""

import json
import os

import pytest
from filelock import FileLock

import seqtrain
from tests.launch.forks import call_in_fork
from tests.support.decoding import PRE_NORM, lively_checkpoint, random_lines, word_vocabulary
from tests.xla.probe import compiled_graphs, counters, unfit_for_a_tpu

COMMON = {"batch_size": 4, "beam": 3, "nbest": 3, "max_len_b": 8}
REPLAYED = {
    "beam": COMMON,
    "rules": {**COMMON, "no_repeat_ngram_size": 2, "min_len": 3, "unkpen": 1, "max_len_a": 0.2},
    "sampling": {**COMMON, "sampling": True, "sampling_topp": 0.9, "temperature": 0.7},
    "top-k": {**COMMON, "sampling": True, "sampling_topk": 4},
    "bf16": {**COMMON, "bf16": True},
    "groups and dropout": {**COMMON, "diverse_beam_groups": 3, "retain_dropout": True},
    "siblings": {**COMMON, "diversity_rate": 0.5},
}
CASES = {
    **REPLAYED,
    "constraints": {**COMMON, "glossary": "terms.tsv", "constraints": "ordered"},
    "alignments": {**COMMON, "replace_unk": "", "unkpen": -4},
}
# The second input has other lengths and another number of lines, within the same two shapes.
INPUTS = [
    [*random_lines(1, lengths=(20, 20)), *random_lines(5)],
    [*random_lines(2, lengths=(16, 31), seed=4), *random_lines(9, lengths=(1, 15), seed=5)],
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # Enough words for the grouped top-k.
    options = {**PRE_NORM, "encoder_layers": 1, "decoder_layers": 1, "share_all_embeddings": True}
    options["attention_dropout"] = 0.1
    folder = tmp_path_factory.mktemp("m")
    (folder / "terms.tsv").write_text("w1 w2\tw70 w80\nw9\tw90\n")
    return lively_checkpoint(folder / "m.pt", word_vocabulary(300), **options)


def decode_on_xla(checkpoint, options):
    translator = seqtrain.load(checkpoint, tpu=True, **options)
    from torch_xla.debug import metrics

    def count(metric):
        return (metrics.metric_data(metric) or [0])[0]

    def work():
        calls = sum(counters("xla::").values())
        return count("ExecuteTime"), count("TransferFromDeviceTime"), calls

    found, counts, graphs = [], [count("CompileTime")], compiled_graphs()
    for lines in INPUTS:
        found += [[t.text, t.score] for best in translator.nbest(lines) for t in best]
        counts.append(count("CompileTime"))
    notes = {"found": found, "compilations": counts, "fallbacks": list(counters("aten::"))}
    notes["unfit"] = [line for graph in graphs for line in unfit_for_a_tpu(graph)]
    before = work()
    list(translator.nbest(INPUTS[-1][2:]))  # These are three batches of the last shape.
    notes["work"] = [after - first for first, after in zip(before, work(), strict=True)]
    return notes


def decode_all_cases(checkpoint):
    os.chdir(checkpoint.parent)
    return {case: decode_on_xla(checkpoint, options) for case, options in CASES.items()}


@pytest.fixture(scope="module")
def on_xla(checkpoint, common):
    """One process decodes for all of pytest's workers. It can set up XLA's devices only once."""
    notes = common / "decoding.json"
    with FileLock(common / "decoding.lock"):
        if not notes.exists():
            notes.write_text(json.dumps(call_in_fork(decode_all_cases, checkpoint)))
    return json.loads(notes.read_text())


@pytest.mark.parametrize("case", [case for case in CASES if case != "bf16"])
def test_the_results_are_the_cpus(checkpoint, on_xla, case, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    translator = seqtrain.load(checkpoint, cpu=True, **CASES[case])
    expected = [t for lines in INPUTS for best in translator.nbest(lines) for t in best]
    texts, scores = zip(*on_xla[case]["found"], strict=True)
    assert list(texts) == [t.text for t in expected]
    assert list(scores) == pytest.approx([t.score for t in expected], abs=1e-3)


def test_bf16_is_close_to_fp32(on_xla):
    half, full = ([score for _, score in on_xla[case]["found"][::3]] for case in ("bf16", "beam"))
    assert half != full and sum(half) == pytest.approx(sum(full), rel=0.05)


@pytest.mark.parametrize("case", REPLAYED)
def test_each_shape_compiles_once_and_nothing_falls_back(on_xla, case):
    before, after_first, after_second = on_xla[case]["compilations"]
    assert 0 < after_first - before <= 2 * 2  # the encoder and the step, for two lengths
    assert after_second == after_first
    assert on_xla[case]["fallbacks"] == []


@pytest.mark.parametrize("case", ["constraints", "alignments"])
def test_traced_steps_reuse_their_graphs_and_nothing_falls_back(on_xla, case):
    before, after_first, after_second = on_xla[case]["compilations"]
    assert before < after_first == after_second
    assert on_xla[case]["fallbacks"] == []
    assert on_xla[case]["found"] != on_xla["beam"]["found"]


@pytest.mark.parametrize("case", REPLAYED)
def test_steps_are_replayed_and_read_once_in_four(on_xla, case):
    (graphs_run, reads, calls), batches = on_xla[case]["work"], 3
    steps = graphs_run - batches
    assert steps >= 4 * batches and reads <= steps / 4 + batches
    assert calls <= 20 * graphs_run  # to send the rules; a trace of one step takes hundreds
    assert on_xla[case]["unfit"] == []
