"""How soon the default recipe gives a good model: beside fairseq, and on small corpora."""

import json
from pathlib import Path
from statistics import median

from sacrebleu import corpus_bleu

from benchmarks.decoding import hypotheses, trained_model
from benchmarks.machine import machine
from benchmarks.processes import Command, peer, run, seqtrain
from benchmarks.workloads import SMALL, Bench, read_lines

FAIRSEQ_EPOCHS, LEAST_GOAL = 10, 37.5
_BUDGET_SHARES = (1 / 12, 1 / 8, 1 / 5)
"""seqtrain gets these shares of fairseq's time, in a run each."""
Curve = list[tuple[float, float]]
"""Seconds and BLEU, at each checkpoint of a run or at the end of several runs."""


def _test_bleu(bench: Bench, checkpoint: Path) -> float:
    flags = ("--path", checkpoint, "--cpu", "--beam", 5, "--max-len-a", 2, "--max-len-b", 20)
    lines = hypotheses(run(seqtrain("generate", bench.data, *flags)))
    joined = ["".join(line.split()).replace("▁", " ").strip() for line in lines]
    references = read_lines(bench.corpus / f"test.{bench.target}")
    return corpus_bleu(joined, [references], tokenize="none", force=True).score


def _curve(bench: Bench, name: str, command: Command, folder: Path) -> Curve:
    """The trainer and its clock stand still while each checkpoint is scored."""
    curve: Curve = []

    def score(seconds: float) -> None:
        curve.append((seconds, _test_bleu(bench, folder / "checkpoint_last.pt")))
        print(f"{name}: {seconds:.0f} s, BLEU {curve[-1][1]:.2f}", flush=True)

    run([*command, "--save-dir", folder], "saved checkpoint", score)
    return curve


def within(bench: Bench, budget: float, precision: str, seed: int) -> tuple[float, float]:
    """Return the seconds and the BLEU of the default recipe under a time budget."""
    folder = bench.fresh_folder()
    flags = ("--time-budget", f"{budget:.0f}s", "--precision", precision, "--seed", seed)
    seconds = run(seqtrain("train", bench.data, "--cpu", *flags, "--save-dir", folder)).seconds
    score = _test_bleu(bench, folder)
    print(f"seqtrain, {precision}: {seconds:.0f} s, BLEU {score:.2f}", flush=True)
    return seconds, score


def bleu(bench: Bench) -> None:
    """seconds to the test BLEU of fairseq's ten epochs, a seed a repeat; up to an hour"""
    folder = bench.fresh_folder()
    fairseq = peer("fairseq_cli.train", bench.data, *SMALL, "--max-epoch", FAIRSEQ_EPOCHS)
    curves = {"fairseq": [_curve(bench, "fairseq", fairseq, folder)]}
    (folder / "checkpoint_last.pt").replace(trained_model(bench))
    for seed in range(1, bench.repeats + 1):
        for precision in machine()[1]:
            budgets = (share * curves["fairseq"][0][-1][0] for share in _BUDGET_SHARES)
            curve = [within(bench, budget, precision, seed) for budget in budgets]
            curves.setdefault(f"seqtrain, {precision}", []).append(curve)
    (bench.work / "bleu-by-time.json").write_text(json.dumps(curves))
    plot(curves, bench.work / "bleu-by-time.svg")
    _print_times(curves)


def _goal(curves: dict[str, list[Curve]]) -> float:
    """An unlucky run of fairseq does not lower it."""
    return max(LEAST_GOAL, curves["fairseq"][0][-1][1])


def _print_times(curves: dict[str, list[Curve]]) -> None:
    goal, (base, base_bleu) = _goal(curves), curves["fairseq"][0][-1]
    print(f"\n| time to BLEU {goal:.1f} | seconds | times sooner, the median | last BLEU |")
    print("| --- | ---: | ---: | ---: |")
    print(f"| fairseq, {FAIRSEQ_EPOCHS} epochs | {base:.0f} | 1 | {base_bleu:.1f} |")
    for name, runs in list(curves.items())[1:]:
        times = [next((s for s, b in curve if b >= goal), float("inf")) for curve in runs]
        seconds = ", ".join(f"{time:.0f}".replace("inf", "never") for time in times)
        last = ", ".join(f"{curve[-1][1]:.1f}" for curve in runs)
        print(f"| {name} | {seconds} | {base / median(times):.2f} | {last} |", flush=True)


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, runs), colour in zip(curves.items(), ("gray", "C0", "C1"), strict=False):
        for curve in runs:
            minutes, scores = [seconds / 60 for seconds, _ in curve], [score for _, score in curve]
            label = name if curve is runs[0] else None
            axes.plot(minutes, scores, "o-", markersize=3, linewidth=1, label=label, c=colour)
    axes.axhline(_goal(curves), color="lightgray", linestyle="--", zorder=0)
    axes.set(xlabel=f"minutes ({machine()[0]})", ylabel="test BLEU", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def few(bench: Bench) -> None:
    """BLEU and time with no flags on the first 1,000 and 4,000 pairs, a seed a repeat"""
    source, target = bench.source, bench.target
    references = [read_lines(bench.corpus / f"valid.{target}")]
    print(f"\n| pairs, {source}-{target} | seed | seconds | sacreBLEU |")
    print("| ---: | ---: | ---: | ---: |")
    for pairs in (1_000, 4_000):
        prefix = bench.work / f"first{pairs}"
        for language in (source, target):
            lines = read_lines(bench.corpus / f"train.{language}")[:pairs]
            Path(f"{prefix}.{language}").write_text("\n".join([*lines, ""]), encoding="utf-8")
        texts = ("--trainpref", prefix, "--validpref", bench.corpus / "valid")
        for seed in range(1, bench.repeats + 1):
            folder = bench.fresh_folder()
            flags = ("-s", source, "-t", target, *texts, "--seed", seed, "--save-dir", folder)
            seconds = run(seqtrain("train", *flags)).seconds
            files = ("-i", bench.corpus / f"valid.{source}", "-o", folder / "found")
            run(seqtrain("translate", "--path", folder, *files))
            score = corpus_bleu(read_lines(folder / "found"), references).score
            print(f"| {pairs:,} | {seed} | {seconds:.0f} | {score:.1f} |", flush=True)
