"""What flags do through the real commands, where no test of their subject gives them."""

import io
import itertools
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch

from seqtrain.cli.main import main
from seqtrain.data import sampler
from seqtrain.decode.generator import SequenceGenerator
from tests.metrics.made_up import write_run
from tests.stored.test_version_1 import CHECKPOINT, STORED
from tests.support.commands import TINY_MODEL, curve, record, seqtrain
from tests.support.corpora import write_corpus
from tests.support.decoding import as_input, tagged
from tests.train.jobs import checkpoint, train, weights

MODEL = ["--path", CHECKPOINT, "--cpu"]

# Preprocessing


def test_max_length_ratio_says_which_pairs_are_extreme(work):
    # With 10 added to each length, the ratios are 1, 1, 1, 2 and 4.
    sources = ["a" * length for length in (10, 10, 10, 30, 70)]
    corpus = work.paired(sources, [letter * 10 for letter in "vwxyz"])
    for flags, kept in (
        ([], 4),
        (["--max-length-ratio", 1.9], 3),
        (["--max-length-ratio", 4.1], 5),
    ):
        work.run(corpus, "--remove", "ratio", *flags)
        assert [source for source, _ in work.pairs()] == sources[:kept]


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--tokenizer moses", "the @-@ ox &amp; they"),
        ("--tokenizer moses --moses-no-dash-splits", "the-ox &amp; they"),
        ("--tokenizer moses --moses-no-escape", "the @-@ ox & they"),
        ("--bpe-codes codes --bpe-separator ++", "th++ e++ -++ o++ x & th++ e++ y"),
    ],
)
def test_tokenizer_flags_shape_the_tokens_and_the_text_comes_back(work, flags, tokens):
    work.write("codes", "#version: 0.2\nt h\n")
    work.run(work.paired(["the-ox & they"], ["x"]), *flags.split())
    directory = work.open()
    ids = directory.subset("train").source[0]
    assert directory.vocabulary.source.decode(ids) == tokens.split()
    assert work.pairs() == [("the-ox & they", "x")]


# Training


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """train and train1 have 30 and 10 pairs; valid and valid1 have 8 and 4."""
    folder = tmp_path_factory.mktemp("sharded")
    one, other = write_corpus(folder, train=30, valid=8), folder / "other"
    write_corpus(other, train=10, valid=4)
    subsets = ["--trainpref", one / "train", "--validpref", one / "valid", other / "valid"]
    subsets += ["--testpref", other / "train"]
    seqtrain("preprocess", "-s", "src", "-t", "tgt", *subsets, "--destdir", folder / "bin")
    for path in (folder / "bin").glob("test.*"):
        path.rename(path.with_name(path.name.replace("test", "train1")))
    return folder / "bin"


def test_shards_are_repeated_combined_or_ignored_as_asked(sharded, tmp_path):
    assert "valid1 would not be used" in train(sharded, tmp_path, "--max-epoch 1", status=2).err
    for name, flags, trained, validated in (
        ("ignored", "--ignore-unused-valid-subsets", 40, 8),
        ("combined", "--combine-valid-subsets --upsample-primary 3", 100, 12),
    ):
        train(sharded, tmp_path / name, f"--max-epoch 1 {flags}")
        assert sum(curve(tmp_path / name, "nsentences")) == trained
        assert [entry["nsentences"] for entry in record(tmp_path / name, "valid")] == [validated]


def test_max_tokens_valid_sizes_only_the_validation_batches(data, tmp_path):
    for name, flags in (("usual", ""), ("small", "--max-tokens-valid 1")):
        train(data, tmp_path / name, f"--max-update 1 --task translation {flags}")
    usual, small = (record(tmp_path / name, "valid")[-1] for name in ("usual", "small"))
    assert (usual["batches"], small["batches"]) == (2, 20)  # 16 rows, a multiple of 8, and 4
    assert small["loss"] == pytest.approx(usual["loss"], abs=1e-5)
    assert curve(tmp_path / "small") == curve(tmp_path / "usual")


@pytest.mark.parametrize("ahead", [0, 3])
def test_data_buffer_size_is_how_many_updates_are_prepared_ahead(data, tmp_path, ahead):
    real = sampler.ThreadPoolExecutor.submit
    with mock.patch.object(sampler.ThreadPoolExecutor, "submit", autospec=True) as submit:
        submit.side_effect = real
        flags = f"--max-update 1 --disable-validation --no-save --data-buffer-size {ahead}"
        train(data, tmp_path, flags)
    assert sum(call.args[1].__name__ == "prepare" for call in submit.call_args_list) == 1 + ahead


def first_update(data, folder, flags):
    """How the first update changes each tensor."""
    words = ["train", data, *TINY_MODEL, "--batch-size", 40, "--disable-validation", *flags.split()]
    seqtrain(*words, "--save-dir", folder, "--stop-at-update", 0)
    before = weights(folder)
    seqtrain(*words, "--save-dir", folder, "--max-update", 1)
    return {name: after - before[name] for name, after in weights(folder).items()}


@pytest.mark.parametrize(
    ("flags", "next_rate", "of_zeros", "of_ones"),
    [
        ("--relative-step", 1e-2, 1e-2, 1e-2),
        ("--relative-step --warmup-init", 2e-6, 1e-6, 1e-6),
        ("--lr 0.1 --scale-parameter", 0.1, 1e-4, 0.1),
        ("--lr 0.1 --scale-parameter --adafactor-eps (1e-30,0.5)", 0.1, 0.05, 0.1),
    ],
)
def test_adafactors_first_step_moves_a_vector_by_its_rate(
    data, tmp_path, flags, next_rate, of_zeros, of_ones
):
    change = first_update(data, tmp_path, f"--optimizer adafactor {flags}")
    for kind, expected in (("bias", of_zeros), ("weight", of_ones)):
        moved = change[f"decoder.layers.0.final_layer_norm.{kind}"].abs().tolist()
        assert moved == pytest.approx([expected] * 32, rel=1e-3, abs=1e-7)
    assert curve(tmp_path, "lr") == [next_rate]


def test_muon_lr_scales_the_matrices_steps_and_no_others(data, tmp_path):
    usual, tripled = (
        first_update(data, tmp_path / str(rate), f"--optimizer muon --lr 0.001 --muon-lr {rate}")
        for rate in (0.01, 0.03)
    )
    for name, factor in (("fc1.weight", 3), ("fc1.bias", 1)):
        step = usual[f"encoder.layers.0.{name}"]
        assert step.any()
        torch.testing.assert_close(tripled[f"encoder.layers.0.{name}"], factor * step)


def test_decoder_freeze_embed_keeps_that_table_alone(data, tmp_path):
    change = first_update(data, tmp_path, "--optimizer adam --lr 0.01 --decoder-freeze-embed")
    tables = {name: bool(step.any()) for name, step in change.items() if "embed_tokens" in name}
    assert tables == {"encoder.embed_tokens.weight": True, "decoder.embed_tokens.weight": False}


def test_a_run_that_saved_no_optimiser_state_says_so_when_it_resumes(data, tmp_path):
    train(data, tmp_path, "--max-update 1 --no-save-optimizer-state")
    assert not checkpoint(tmp_path).get("optimizer")
    assert "the optimiser starts afresh" in train(data, tmp_path, "--max-update 2").out
    assert checkpoint(tmp_path)["optimizer"]


def test_a_gpus_transport_is_refused_on_the_cpu(data, tmp_path):
    flags = "--cpu --max-update 1 --distributed-backend"
    assert "nccl needs GPUs" in train(data, tmp_path, f"{flags} nccl", status=2).err


# Validating and decoding


@pytest.mark.parametrize("flag", ["--max-source-positions", "--max-target-positions"])
def test_validate_leaves_out_what_is_over_a_limit(work, tmp_path, flag):
    corpus = work.paired(["w1", "w1 w2 w3 w4 w5 w6", "w2 w3 w4 w5 w6 w7"], ["w1"] * 3)
    languages = "-s", "en", "-t", "de"
    if flag == "--max-target-positions":
        languages = "-s", "de", "-t", "en"
    work.run(corpus, "--validpref", corpus, "--joined-dictionary")
    train(work.last, tmp_path / "run", f"--max-update 1 {' '.join(languages)}")
    words = ["validate", work.last, *languages, "--path", "run/checkpoint_last.pt", flag, 6]
    words += ["--batch-size", 5, "--metrics-file", "metrics.jsonl"]
    assert "line 2" in seqtrain(*words, status=2).err
    seqtrain(*words, "--skip-invalid-size-inputs-valid-test")
    assert record(tmp_path, "valid")[-1]["nsentences"] == 1


def test_another_task_is_refused():
    assert tokens_of("w1 w2", "--task", "translation") == tokens_of("w1 w2")
    assert "translation" in seqtrain("translate", *MODEL, "--task", "masked_lm", status=2).err


def tokens_of(source, *flags):
    """Those of each hypothesis, from a model that copies its source."""
    out = seqtrain("interactive", *MODEL, *flags, stdin=as_input([source])).out
    return [fields[-1].split() for _, _, fields in tagged(out, "H")]


def test_no_repeat_ngram_size_forbids_what_the_model_would_repeat():
    def repeats(tokens):
        return len(set(itertools.pairwise(tokens))) < len(tokens) - 1

    assert repeats(*tokens_of("w1 w1 w1 w1"))
    assert not any(
        map(repeats, tokens_of("w1 w1 w1 w1", "--no-repeat-ngram-size", 2, "--nbest", 5))
    )


def test_the_least_sampling_topp_is_greedy_search():
    search = "--sampling", "--beam", 8, "--nbest", 8, "--temperature", 3, "--max-len-b", 9
    greedy = tokens_of("w1 w2 w3", "--beam", 1)
    assert tokens_of("w1 w2 w3", *search, "--sampling-topp", 1e-6) == greedy * 8
    assert tokens_of("w1 w2 w3", *search, "--sampling-topp", 1) != greedy * 8


def test_generate_cuts_batches_to_the_required_multiple():
    real = SequenceGenerator._with_shared_length_limit
    for multiple, rows in ((1, 7), (3, 6)):
        flags = "--batch-size", 7, "--required-batch-size-multiple", multiple, "--max-len-b", 1
        with mock.patch.object(
            SequenceGenerator, "_with_shared_length_limit", autospec=True
        ) as batches:
            batches.side_effect = real
            seqtrain("generate", STORED / "data", *MODEL, *flags)
        assert len(batches.call_args_list[0].args[1]) == rows


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    "flags", ["", "--log-format tqdm", "--log-format none", "--no-progress-bar"]
)
def test_the_log_goes_to_a_file_too_and_a_terminal_gets_a_bar_unless_told(work, tmp_path, flags):
    words = ["translate", *MODEL, "-i", work.write("in", "w1\n"), "-o", "out", "--log-file", "log"]
    with redirect_stderr(Terminal()) as terminal:
        assert main([*map(str, words), *flags.split()]) == 0
    assert (" sentences [" in terminal.getvalue()) == (flags in ("", "--log-format tqdm"))
    for text in (terminal.getvalue(), (tmp_path / "log").read_text()):
        assert "translated 1 lines" in text


# Comparing


@pytest.mark.parametrize(
    ("flag", "change"), [("--gnorm-tolerance", {"gnorm": 2.5}), ("--lr-tolerance", {"lr": 5e-4})]
)
def test_a_tolerance_is_a_share_of_the_larger_value(tmp_path, flag, change):
    runs = write_run(tmp_path / "a"), write_run(tmp_path / "b", changes={4: change})
    seqtrain("compare", *runs, flag, 0.201)
    seqtrain("compare", *runs, flag, 0.199, status=3)
