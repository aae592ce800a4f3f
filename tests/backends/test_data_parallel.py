"""One job is one computation, whatever its workers and its sharding."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch
from filelock import FileLock

from seqtrain.checkpoint.files import load_checkpoint
from seqtrain.parity.layers import FILE_NAME, first_layer, read_summaries
from tests.launch.forks import by_flags, by_slurm, job
from tests.launch.jobs import Training, launch, notes, run_out_of_memory_early, signal_at_update_3
from tests.support.commands import TINY, TINY_MODEL, curve, record, seqtrain
from tests.support.corpora import make_data

pytestmark = pytest.mark.slow

PAIRS, VALID_PAIRS = 200, 21
COMMON = [
    *(*TINY, "--batch-size", 8, "--required-batch-size-multiple", 1, "--batch-size-valid", 5),
    *("--cpu", "--max-epoch", 2, "--bucket-cap-mb", 0.01, "--no-epoch-checkpoints", "--dropout", 0),
]
DROPOUT = "--dropout 0.2 --attention-dropout 0.1 --activation-dropout 0.1"
SPARSE = "--sparse-embed-grad --encoder-char-ngrams 2 3 --char-ngram-buckets 50"
CLIPS = "--clip-tensor-norm 0.3 --clip-tensor-relative --clip-tensor-norm-type l1 --clip-norm 0.5"
SMOOTHED = "label_smoothed_cross_entropy"
WATCHED = "decoder.layers.0.fc1.weight"
EMA = "--store-ema --ema-decay 0.8"
SHARDINGS = {"plain": "", "zero": "--zero-sharding os", "fsdp": "--ddp-backend fully_sharded"}
KEPT = "--ddp-backend fully_sharded --no-reshard-after-forward"

# Name: the flags, and how closely the losses must agree.
FEATURES = {
    "base": ('--eval-bleu --eval-bleu-args {"beam":1,"max_len_b":10} --eval-tokenized-bleu', 1e-3),
    "dropout": (f"{DROPOUT} {EMA} --share-all-embeddings --encoder-learned-pos", 1e-3),
    # SGD does not hide a gradient of the wrong size, as Adam does.
    "clips": (f"{CLIPS} {EMA} --optimizer sgd --lr 0.5 --momentum 0.5 --probe-layers 2", 1e-3),
    "frozen": ("--freeze encoder.embed_tokens.* decoder.*.fc1.* --checkpoint-activations", 1e-3),
    "bf16": ("--bf16 --max-update 7", 1e-2),
    "amp": ("--amp --bf16 --max-update 3", 1e-2),
    "fp16": ("--fp16 --fp16-init-scale 16384 --max-update 3", 1e-2),
    "sparse": (f"{SPARSE} --clip-norm 0.5", 1e-3),
    "memory_efficient": (f"{SPARSE} --memory-efficient-bf16 --max-update 3", 1e-2),
    "packed": ("--pack --max-tokens 40 --sentence-avg --max-update 9", 1e-3),
    "rdrop": (
        f"{DROPOUT} --rdrop-alpha 2 --label-smoothing 0.1 --criterion {SMOOTHED} --max-update 4",
        1e-3,
    ),
    "muon": ("--optimizer muon --max-update 5", 1e-3),
    "bf16_exchange": ("--bf16-gradient-exchange --max-update 3", 1e-2),
}
REFUSED = {("fsdp", "sparse"), ("fsdp", "memory_efficient"), ("fsdp", "muon")}
ON_TWO = [(2, s, f) for s in SHARDINGS for f in FEATURES if (s, f) not in REFUSED]
ON_TWO += [(2, "kept", "clips"), (2, "kept", "bf16")]
ON_FOUR = [(4, s, "dropout") for s in SHARDINGS] + [(4, "plain", "base"), (4, "zero", "sparse")]
# From one sharding on two workers, to another on one, two or four.
RESUMED = [("plain", 4, "fsdp"), ("fsdp", 4, "zero"), ("zero", 1, "plain"), ("fsdp", 2, "fsdp")]
RESUMED += [("plain", 2, "plain"), ("zero", 2, "zero")]
SIGNALS = {"plain": signal.SIGTERM, "zero": signal.SIGINT, "fsdp": signal.SIGUSR1}


class Runs:
    """Every training takes four batches an update."""

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "bin"

    def dir(self, *name):
        return self.folder / "-".join(map(str, name))

    def flags(self, name, workers, sharding, feature):
        words = (
            f"{SHARDINGS.get(sharding, KEPT)} {FEATURES[feature][0]} --update-freq {4 // workers}"
        )
        common = list(COMMON)
        if "sgd" in words:
            del common[common.index("--adam-betas") : common.index("--adam-betas") + 2]
        if "--pack" in words:
            del common[common.index("--batch-size") : common.index("--batch-size-valid") + 2]
        save_dir = self.dir(*name)
        log = ["--log-file", save_dir.with_suffix(".log")]
        return [self.data, *common, *words.split(), "--save-dir", save_dir, *log]

    def resuming(self, old, workers, new):
        name = ("resumed", old, workers, new)
        shutil.copytree(self.dir("stopped", old), self.dir(*name))
        return self.flags(name, workers, new, "dropout")

    def train(self, trainings, placed, size, status=0):
        with job(self.folder, partial(launch, trainings), placed=placed, size=size) as forks:
            for fork in forks:
                fork.output(status)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trained once, however many of pytest's processes ask."""
    base = tmp_path_factory.getbasetemp()
    runs = Runs((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "workers")
    with FileLock(runs.folder.with_suffix(".lock")):
        if not runs.folder.exists():
            train_all(runs)
    return runs


def train_all(runs):
    make_data(runs.folder, "--joined-dictionary", train=PAIRS, valid=VALID_PAIRS)
    for feature in FEATURES:
        seqtrain("train", *runs.flags((1, feature), 1, "plain", feature))

    for sharding, number in SIGNALS.items():
        flags = runs.flags(("stopped", sharding), 2, sharding, "dropout")
        training = Training(flags, partial(signal_at_update_3, number))
        runs.train([training], by_flags, 2, status=128 + number)

    on_two = [Training(runs.flags(case, *case)) for case in ON_TWO]
    on_two.append(Training(runs.flags(["split"], 2, "zero", "dropout"), run_out_of_memory_early))
    on_two += [Training(runs.resuming(*case)) for case in RESUMED if case[1] == 2]
    runs.train(on_two, by_slurm, 2)

    on_four = [Training(runs.flags(case, *case)) for case in ON_FOUR]
    on_four += [Training(runs.resuming(*case)) for case in RESUMED if case[1] == 4]
    runs.train(on_four, by_flags, 4)
    seqtrain("train", *runs.resuming("zero", 1, "plain"))


def last_checkpoint(save_dir):
    return load_checkpoint(str(save_dir / "checkpoint_last.pt"))


@pytest.mark.parametrize(("workers", "sharding", "feature"), ON_TWO + ON_FOUR)
def test_workers_and_shardings_give_the_curve_of_one_worker(runs, workers, sharding, feature):
    alone, together = runs.dir(1, feature), runs.dir(workers, sharding, feature)
    tolerance = FEATURES[feature][1]
    assert record(together, "run")[0]["world_size"] == workers
    assert curve(together, "ntokens") == curve(alone, "ntokens")
    assert curve(together) == pytest.approx(curve(alone), abs=tolerance)
    assert curve(together, "gnorm") == pytest.approx(curve(alone, "gnorm"), rel=5 * tolerance)
    for found, expected in zip(record(together, "valid"), record(alone, "valid"), strict=True):
        assert (found["nsentences"], found["ntokens"]) == (VALID_PAIRS, expected["ntokens"])
        assert found["loss"] == pytest.approx(expected["loss"], abs=tolerance)
    digests = [worker["digest"] for worker in notes(together)]
    assert digests == digests[:1] * workers


@pytest.mark.parametrize("case", [case for case in ON_TWO + ON_FOUR if case[2] == "base"])
def test_bleu_counts_each_pair_once(runs, case):
    found, expected = (record(runs.dir(*name), "valid")[-1]["bleu"] for name in (case, (1, "base")))
    assert found == pytest.approx(expected) and expected > 0


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_checkpoint_holds_whole_tensors(runs, sharding):
    found = last_checkpoint(runs.dir(2, sharding, "clips"))
    expected = last_checkpoint(runs.dir(1, "clips"))
    close = partial(torch.testing.assert_close, atol=1e-3, rtol=0)
    close(found.model, expected.model)
    close(found.ema, expected.ema)
    assert not torch.equal(*(part[WATCHED] for part in (found.model, found.ema)))
    close(found.optimizer.tensors, expected.optimizer.tensors)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_the_layer_probe_sees_whole_tensors(runs, sharding):
    runs_compared = runs.dir(2, sharding, "clips"), runs.dir(1, "clips")
    found, expected = (read_summaries(run / FILE_NAME) for run in runs_compared)
    assert found["gradient"].keys() == expected["gradient"].keys() != set()
    assert first_layer(found, expected, 1e-3) is None


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_all_workers_skip_an_overflow(runs, sharding):
    scales = curve(runs.dir(2, sharding, "fp16"), "loss_scale")
    assert scales == curve(runs.dir(1, "fp16"), "loss_scale") and scales[0] < 16384


def test_gradients_are_reduced_once_an_update_in_fp32_and_during_the_backward_pass(runs):
    worker = notes(runs.dir(2, "plain", "bf16"))[1]
    formats, sizes, in_backward = zip(*worker["sums"], strict=True)
    assert set(formats) == {"torch.float32"}
    assert sum(sizes) == pytest.approx(7 * worker["stepped"], rel=0.01)
    assert in_backward.count(False) == 7 < in_backward.count(True)  # only the embeddings wait


def test_fsdp_exchanges_once_an_update_if_it_may_keep_whole_gradients(runs):
    kept, resharded = (notes(runs.dir(2, s, "bf16"))[0]["scatters"] for s in ("kept", "fsdp"))
    assert kept == 7 and resharded > 13


def test_sparse_embeddings_are_not_summed_whole(runs):
    worker = notes(runs.dir(2, "plain", "sparse"))[0]
    tensors = last_checkpoint(runs.dir(2, "plain", "sparse")).optimizer.tensors
    dense = sum(state["exp_avg"].numel() for name, state in tensors.items() if "embed" not in name)
    assert worker["sparse"] == 4
    assert sum(size for _, size, _ in worker["sums"]) == pytest.approx(14 * dense, rel=0.01)


@pytest.mark.parametrize("sharding", ["zero", "fsdp"])
def test_sharding_spreads_the_state_evenly(runs, sharding):
    whole = notes(runs.dir(4, "plain", "dropout"))[0]["stepped"]
    shares = [worker["stepped"] for worker in notes(runs.dir(4, sharding, "dropout"))]
    assert sum(shares) == whole
    if sharding == "zero":  # which never cuts a tensor, so one worker has the position embeddings
        assert shares.pop(0) == 1026 * 32
    assert max(shares) < 1.1 * min(shares)


def test_one_worker_redoes_its_batch_in_pieces(runs):
    assert curve(runs.dir("split")) == pytest.approx(curve(runs.dir(1, "dropout")), abs=1e-3)
    output = (runs.folder / "rank1of2.out").read_text()
    assert "ran out of memory" in output and "rank 1" in output


@pytest.mark.parametrize("sharding", SIGNALS)
def test_a_signal_to_one_worker_stops_all_at_one_saved_update(runs, sharding):
    stopped = runs.dir("stopped", sharding)  # `train_all` has checked the exit statuses
    assert [worker["updates"] for worker in notes(stopped)] == [5, 5]
    assert last_checkpoint(stopped).progress.num_updates == len(curve(stopped)) == 5


@pytest.mark.parametrize(("old", "workers", "new"), RESUMED)
def test_a_job_resumes_mid_epoch_on_other_workers_and_shardings(runs, old, workers, new):
    resumed = runs.dir("resumed", old, workers, new)
    assert len(record(resumed, "run")) == 2
    assert curve(resumed) == pytest.approx(curve(runs.dir(1, "dropout")), abs=1e-3)
    found, expected = (
        last_checkpoint(run).ema[WATCHED] for run in (resumed, runs.dir(1, "dropout"))
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    if workers == 2:
        assert curve(resumed) == curve(runs.dir(2, new, "dropout"))
    else:
        assert f"on {workers} workers; it was 4 on 2" in resumed.with_suffix(".log").read_text()


def test_each_pair_is_seen_once_an_epoch_across_the_change(runs):
    workers = notes(runs.dir("stopped", "plain")) + notes(runs.dir("resumed", "plain", 4, "fsdp"))
    seen = sorted(pair for worker in workers for pair in worker["pairs"])
    assert seen == sorted(2 * list(range(PAIRS)))


@pytest.mark.parametrize(
    "flags",
    [
        "--sparse-embed-grad",
        "--encoder-char-ngrams 2 3",
        "--memory-efficient-bf16",
        "--optimizer muon",
        "--optimizer adafactor",
    ],
)
def test_what_fsdp_cannot_do_is_refused_by_name(data, flags):
    words = f"{flags} {SHARDINGS['fsdp']}".split()
    error = seqtrain("train", data, *TINY_MODEL, "--max-tokens", 64, *words, status=2).err
    assert words[0] in error and "fully_sharded" in error
