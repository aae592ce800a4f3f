"""The jobs that the training tests inspect. Each runs once, when a test first asks for it."""

import random
import socket
from contextlib import suppress

from filelock import FileLock, Timeout

from tests.golden.jobs import JOBS, golden
from tests.support.commands import TINY_MODEL
from tests.support.corpora import make_data
from tests.xla.probe import DROPOUT, NO_DROPOUT, Job, on_xla

LAUNCHES = {"one": 1, "two": 2, "eight": 8, "spmd": 8}
PAIRS, VALID_PAIRS = 101, 3
# An epoch has 26 batches. With 8 in an update, the fourth update is mostly filler.
PLAIN = [
    *(*NO_DROPOUT, "--share-all-embeddings", "--input_shapes", "4x16", "--clip-norm", 1),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 6),
    *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", 0.1),
]
LENGTHS = [
    *(*DROPOUT, "--max-tokens", 400, "--max-shapes", 2, "--max-epoch", 2),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 3, "--checkpoint-activations"),
    *("--encoder-layerdrop", 0.3, "--decoder-layerdrop", 0.3),
    *("--report-accuracy", "--ignore-prefix-size", 1),
]
# The first loss scale overflows fp16, so the run starts with skipped steps.
NUMERICS = [
    *(*NO_DROPOUT, "--input_shapes", "8x16", "--max-update", 20, "--lr", 0.001),
    *("--lr-scheduler", "inverse_sqrt", "--warmup-updates", 6),
    *("--fp16", "--fp16-init-scale", 2**16, "--fp16-scale-tolerance", 0),
    *("--clip-tensor-norm", 0.05, "--clip-tensor-relative", "--clip-norm", 1, "--log-norm-ratio"),
    *("--sparse-embed-grad", "--encoder-char-ngrams", 2, 3, "--char-ngram-buckets", 64),
    *("--char-ngram-max-per-token", 8),
]
MEMORY_EFFICIENT = [
    *NO_DROPOUT,
    "--input_shapes",
    "32x16",
    "--max-epoch",
    2,
    "--memory-efficient-bf16",
]
RECIPE = [
    *("--recipe", "small-fast", "--encoder-layers", 1, "--decoder-layers", 1),
    *("--encoder-embed-dim", 32, "--decoder-embed-dim", 32, "--input_shapes", "4x32"),
    *("--encoder-ffn-embed-dim", 32, "--decoder-ffn-embed-dim", 32),
    *("--max-epoch", 2, "--warmup-updates", 2, "--precision", "fp32"),
    *("--rdrop-alpha", 1, "--store-ema", "--ema-decay", 0.5),
    *("--eval-bleu", "--eval-bleu-args", '{"beam": 2, "max_len_b": 6}'),
]
# Each variant is added to PLAIN. Variants with the same precision share the graph of a batch.
VARIANTS = {
    "sgd": ["--optimizer", "sgd", "--momentum", 0.9, "--weight-decay", 0.01],
    "nag": [
        *("--optimizer", "nag", "--clip-tensor-value", -0.002, 0.002),
        *("--clip-tensor-exclude", "*.k_proj.*", "*.v_proj.*"),
    ],
    "adagrad": ["--optimizer", "adagrad"],
    "adafactor": ["--optimizer", "adafactor"],
    "autocast": [
        "--optimizer",
        "adam",
        "--bf16",
        "--amp",
        "--eval-bleu",
        "--eval-bleu-args",
        '{"max_len_b": 6}',
    ],
    "masters": [
        "--bf16",
        "--optimizer",
        "muon",
        "--store-ema",
        "--ema-decay",
        0.5,
        "--average-over",
        0.5,
    ],
}
BASE_DEPTH = ["--encoder-layers", 6, "--decoder-layers", 6, "--disable-validation", "--no-save"]


class Jobs:
    def __init__(self, root):
        self.root = root
        with self._lock("data"):
            self.data = self._corpus("short", train=PAIRS, valid=VALID_PAIRS)
            self.long_data = self._corpus("long", train=24, valid=2, lengths=(1, 200))
            self.golden_data = self._corpus("golden")
            self.vectors = root / "vectors.txt"
            if not self.vectors.exists():
                draw = random.Random(1).gauss
                rows = ([f"w{i}", *(f"{draw(0, 0.2):.4f}" for _ in range(32))] for i in range(8))
                self.vectors.write_text("".join(" ".join(row) + "\n" for row in rows))

    def _lock(self, name):
        return FileLock(self.root / f"{name}.lock")

    def _corpus(self, name, **sizes):
        folder = self.root / name
        return (
            folder / "bin" if folder.exists() else make_data(folder, "--joined-dictionary", **sizes)
        )

    def plain(self, name, workers, *flags, updates=20):
        sizes = "--update-freq", 8 // workers, "--max-update", updates
        return Job.of(self.root / name, self.data, *PLAIN, *sizes, *flags)

    def _variant(self, launch, name, workers=1):
        sizes = "--update-freq", 8 // workers, "--max-update", 12, "--lr", 0.003
        flags = *PLAIN, *sizes, *VARIANTS[name]
        return Job.of(self.root / f"{launch}-{name}", self.data, *flags, model=TINY_MODEL)

    def _interrupted(self, launch, workers, updates=20):
        """Split the plain job into a run that stops in mid-epoch and one that resumes it."""
        name = f"{launch}-interrupted"
        return {
            "stopped": self.plain(name, workers, "--stop-at-update", 6, updates=updates),
            "continued": self.plain(name, workers, updates=updates),
        }

    def _golden(self, name, workers):
        """Eight devices each take one of the eight rows of an update's two batches."""
        sizes = ("--input_shapes", "1x24") if workers == 8 else ("--update-freq", 2 // workers)
        flags = *JOBS["packed"], *sizes, "--golden", golden("packed"), "--no-save"
        return Job.of(self.root / name, self.golden_data, *flags, model=[], counts_updates=False)

    def _lengths(self, name):
        return Job.of(self.root / name, self.long_data, *LENGTHS)

    def _numerics(self, name, workers):
        flags = "--encoder-embed-path", self.vectors, "--update-freq", 2 // workers
        return Job.of(self.root / name, self.data, *NUMERICS, *flags)

    def _recipe(self, name, workers):
        return Job.of(self.root / name, self.data, *RECIPE, "--update-freq", 2 // workers, model=[])

    def cpu(self, name):
        job = {
            "plain": self.plain("cpu-plain", 1),
            "begun": self.plain("cpu-begun", 1, updates=6),
            "lengths": self._lengths("cpu-lengths"),
            "memory_efficient": Job.of(
                self.root / "cpu-memory-efficient", self.data, *MEMORY_EFFICIENT
            ),
            "numerics": self._numerics("cpu-numerics", 1),
            "recipe": self._recipe("cpu-recipe", 1),
            **{variant: self._variant("cpu", variant) for variant in VARIANTS},
        }[name]
        with self._lock("cpu"):
            return job.on_cpu()

    def launch(self, name):
        """Return the jobs of one launch, by name.

        If another of pytest's workers is running it, this one runs other launches meanwhile.
        """
        for candidate in (name, *LAUNCHES):
            with suppress(Timeout), self._lock(candidate).acquire(blocking=False):
                jobs = self._launch(candidate)
                if candidate == name:
                    return jobs
        with self._lock(name):
            return self._launch(name)

    def _launch(self, name):
        failed = self.root / f"{name}.failed"
        assert not failed.exists(), f"the launch {name} failed in an earlier test"
        failed.touch()
        launches = {"one": self._one, "two": self._two, "eight": self._eight, "spmd": self._spmd}
        jobs = launches[name]()
        failed.unlink()
        return jobs

    def _one(self):
        jobs = {
            "plain": self.plain("one-plain", 1),
            "lengths": self._lengths("one-lengths"),
            "memory_efficient": Job.of(
                self.root / "one-memory-efficient", self.data, *MEMORY_EFFICIENT
            ),
            **self._interrupted("one", 1),
            **{name: self._variant("one", name) for name in VARIANTS if name != "masters"},
            "golden": self._golden("one-golden", 1),
            "deep": self.plain("one-deep", 8, *BASE_DEPTH, updates=4),
        }
        return on_xla(jobs, "--num_cores", 1)

    def _two(self):
        jobs = {
            "plain": self.plain("two-plain", 2),
            "resumed": self.plain("two-resumed", 2, updates=10).after(self.cpu("begun")),
            "numerics": self._numerics("two-numerics", 2),
            "recipe": self._recipe("two-recipe", 2),
            **self._interrupted("two", 2),
        }
        # With a port of their own, the replicas find each other as those of a pod do.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        return on_xla(jobs, "--num_cores", 2, "--distributed-port", port)

    def _eight(self):
        jobs = {
            "plain": self.plain("eight-plain", 8, updates=8),
            **self._interrupted("eight", 8, 8),
            "golden": self._golden("eight-golden", 8),
        }
        return on_xla(jobs, "--num_cores", 8)

    def _spmd(self):
        jobs = {
            "plain": self.plain("spmd-plain", 8),
            "resumed": self.plain("spmd-resumed", 8, updates=10).after(self.cpu("begun")),
            **self._interrupted("spmd", 8),
            "masters": self._variant("spmd", "masters", 8),
            "golden": self._golden("spmd-golden", 8),
        }
        return on_xla(jobs, "--spmd", "--num_cores", 8)
