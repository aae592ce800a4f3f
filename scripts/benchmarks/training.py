"""Real target tokens a second."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.machine import machine
from benchmarks.processes import Finished, peer, run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.workloads import MEDIUM, SMALL, Bench, read_lines

_SOCKEYE = """
    --use-cpu --num-layers 4 --transformer-model-size 128 --num-embed 128
    --transformer-attention-heads 4 --transformer-feed-forward-num-hidden 256 --shared-vocab
    --weight-tying-type src_trg_softmax --batch-type max-word --batch-size 4096
    --transformer-dropout-attention 0 --transformer-dropout-act 0 --max-updates 60
    --decode-and-evaluate 0
"""


def training_logs(finished: Finished) -> list[tuple[float, dict[str, Any]]]:
    """The figures of each `train_inner` line, after its seconds from the start."""
    return [
        (seconds, json.loads(line[line.index("{") :]))
        for seconds, line in finished.lines
        if "train_inner" in line
    ]


def steady_rate(finished: Finished) -> float:
    """From the first log line to the last, by our clock; the updates before are a warm-up."""
    logs = training_logs(finished)
    interval = int(logs[0][1]["num_updates"])
    tokens = sum(float(log["wpb"]) * interval for _, log in logs[1:])
    return tokens / (logs[-1][0] - logs[0][0])


def for_updates(warm_up: int, timed: int) -> list[object]:
    flags = ("--log-interval", warm_up, "--max-update", warm_up + timed)
    return [*flags, "--no-save", "--disable-validation"]


def ours(data: Path, folder: Path, flags: Sequence[object]) -> tuple[Finished, float]:
    """Also returns the model FLOP a target token."""
    finished = run(seqtrain("train", data, *flags, "--save-dir", folder))
    entries = map(json.loads, read_lines(folder / "metrics.jsonl"))
    return finished, median(e["flops"] / e["wps"] for e in entries if e["kind"] == "train")


def _seqtrain(bench: Bench, flags: Sequence[object]) -> Lap:
    finished, operations = ours(bench.data, bench.fresh_folder(), flags)
    rate, peak = steady_rate(finished), machine()[1]["bf16" if "--bf16" in flags else "fp32"]
    return Lap(rate, finished.megabytes, f"{rate * operations / peak:.0%} of the matmul peak")


def _fairseq(bench: Bench, flags: Sequence[object]) -> Finished:
    return run(peer("fairseq_cli.train", bench.data, *flags, "--save-dir", bench.fresh_folder()))


def _fairseq_steady(bench: Bench, flags: Sequence[object]) -> Lap:
    finished = _fairseq(bench, flags)
    return Lap(steady_rate(finished), finished.megabytes)


def _target_lengths(bench: Bench) -> list[int]:
    return [len(line.split()) + 1 for line in read_lines(bench.pieces("train", bench.target))]


def _sockeye(bench: Bench) -> Lap:
    """It counts tokens another way, so its sentences a second are converted."""
    texts = [
        bench.pieces(s, side) for s in ("train", "valid") for side in (bench.source, bench.target)
    ]
    files = [word for pair in zip(("-s", "-t", "-vs", "-vt"), texts, strict=True) for word in pair]
    finished = run(peer("sockeye.train", *files, "-o", bench.fresh_folder(), *_SOCKEYE.split()))
    (speed,) = re.findall(r"\bs/sec=([\d.]+)", "\n".join(line for _, line in finished.lines))
    lengths = _target_lengths(bench)
    return Lap(float(speed) * sum(lengths) / len(lengths), finished.megabytes)


def _our_modes() -> dict[str, list[str]]:
    modes = {"seqtrain": [], "seqtrain `--pack`": ["--pack"]}
    if "bf16" in machine()[1]:
        modes["seqtrain `--pack --bf16`"] = ["--pack", "--bf16"]
    return modes


def _steady_contenders(bench: Bench, flags: list[object]) -> dict[str, partial[Lap]]:
    own = {name: partial(_seqtrain, bench, [*flags, *more]) for name, more in _our_modes().items()}
    return {"fairseq": partial(_fairseq_steady, bench, flags), **own}


def small(bench: Bench) -> None:
    """tokens a second on the small workload, beside fairseq and Sockeye"""
    contenders = _steady_contenders(bench, [*SMALL, *for_updates(5, 25)])
    contenders["Sockeye"] = partial(_sockeye, bench)
    race("small workload", "tokens/s", contenders, bench.repeats)


def medium(bench: Bench) -> None:
    """tokens a second on the medium workload"""
    contenders = _steady_contenders(bench, [*MEDIUM, *for_updates(2, 4)])
    del contenders["seqtrain"]
    race("medium workload", "tokens/s", contenders, bench.repeats)


def epoch(bench: Bench) -> None:
    """one epoch of the small workload, from the start of Python to its exit"""
    flags, tokens = [*SMALL, "--max-epoch", 1], sum(_target_lengths(bench))

    def whole(more: list[str] | None) -> Lap:
        if more is None:
            finished = _fairseq(bench, flags)
        else:
            finished, _ = ours(bench.data, bench.fresh_folder(), [*flags, *more])
        return Lap(tokens / finished.seconds, finished.megabytes, f"{finished.seconds:.0f} s")

    packed = {name: partial(whole, more) for name, more in _our_modes().items() if more}
    race("one epoch", "tokens/s", {"fairseq": partial(whole, None), **packed}, bench.repeats)


def busy(bench: Bench) -> None:
    """tokens a second of the default recipe, alone and beside a process that only spins"""
    flags = ["--cpu", "--log-format", "json", *for_updates(20, 180)]

    def alone() -> Lap:
        finished, _ = ours(bench.data, bench.fresh_folder(), flags)
        return Lap(steady_rate(finished), finished.megabytes)

    def beside_one() -> Lap:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
            try:
                return alone()
            finally:
                spinner.kill()

    contenders = {"alone": alone, "beside one busy process": beside_one}
    race("the default recipe", "tokens/s", contenders, bench.repeats)
