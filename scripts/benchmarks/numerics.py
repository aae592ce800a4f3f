"""What sparse gradients save, and what per-tensor clipping and a large vector file cost."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.processes import run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.training import for_updates, ours, steady_rate
from benchmarks.workloads import SMALL, Bench, read_lines

_ROWS, _VECTOR_BYTES, _WIDTH = 500_000, 10**9, 128
_UNTIED = [flag for flag in SMALL if flag != "--share-all-embeddings"]


def _profiled(bench: Bench, data: Path, *flags: object) -> Lap:
    """The profile is over before the clock starts."""
    folder = bench.fresh_folder()
    finished, _ = ours(data, folder, ["--pack", "--profile", *flags, *for_updates(14, 14)])
    (phase,) = (line for line in read_lines(folder / "profile.txt") if line.startswith("update "))
    remark = f"clipping and optimiser {phase.split()[1]} ms"
    return Lap(steady_rate(finished), finished.megabytes, remark)


def sparse(bench: Bench) -> None:
    """updates with a source table of 500,000 rows, dense and sparse"""
    data = shutil.copytree(bench.data, bench.fresh_folder())
    dictionary = data / f"dict.{bench.source}.txt"
    missing = _ROWS - len(read_lines(dictionary))
    with dictionary.open("a", encoding="utf-8") as file:
        file.writelines(f"unseen{number} 0\n" for number in range(missing))
    for width, tokens in ((_WIDTH, 2048), (512, 256)):
        sizes = ("--encoder-embed-dim", width, "--max-tokens", tokens)
        lap = partial(_profiled, bench, data, *_UNTIED, *sizes)
        contenders = {"dense": lap, "`--sparse-embed-grad`": partial(lap, "--sparse-embed-grad")}
        race(f"{_ROWS:,} rows of {width}, {tokens:,} tokens", "tokens/s", contenders, bench.repeats)


def clipping(bench: Bench) -> None:
    """the small workload with and without per-tensor clipping"""
    lap = partial(_profiled, bench, bench.data, *SMALL)
    clipped = partial(lap, "--clip-tensor-norm", 0.01, "--clip-tensor-relative")
    race("clipping", "tokens/s", {"none": lap, "per tensor, relative": clipped}, bench.repeats)


def vectors(bench: Bench) -> None:
    """the memory that loading 1 GB of word vectors takes"""
    path, numbers = bench.work / "vectors.txt", " -0.12345" * _WIDTH + "\n"
    known = [line.split(" ")[0] for line in read_lines(bench.data / f"dict.{bench.source}.txt")]
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"unseen{n}{numbers}" for n in range(_VECTOR_BYTES // len(numbers)))
        file.writelines(word + numbers for word in known)
    job = ("train", bench.data, *_UNTIED, "--max-tokens", 128, *for_updates(1, 0), "--save-dir")
    plain = run(seqtrain(*job, bench.fresh_folder()))
    loading = run(seqtrain(*job, bench.fresh_folder(), "--encoder-embed-path", path))
    print(
        f"\n{path.stat().st_size / 1e9:.2f} GB of vectors: {loading.seconds - plain.seconds:.1f} s "
        f"and {loading.megabytes - plain.megabytes:.0f} MB more than without",
        flush=True,
    )
    path.unlink()
