"""Time to a BLEU score: fairseq on the small workload, beside the recipe small-fast."""

import json
from pathlib import Path

from sacrebleu import corpus_bleu

from benchmarks.decoding import hypotheses, trained_model
from benchmarks.machine import machine
from benchmarks.processes import Command, peer, run, seqtrain
from benchmarks.workloads import SMALL, Bench, read_lines

GOAL, MOST_EPOCHS = 37.5, 16
Curve = list[tuple[float, float]]
"""Seconds and BLEU at each epoch's end."""


def _test_bleu(bench: Bench, checkpoint: Path) -> float:
    flags = ("--path", checkpoint, "--cpu", "--beam", 5, "--max-len-a", 2, "--max-len-b", 20)
    lines = hypotheses(run(seqtrain("generate", bench.data, *flags)))
    joined = ["".join(line.split()).replace("▁", " ").strip() for line in lines]
    references = read_lines(bench.corpus / f"test.{bench.target}")
    return corpus_bleu(joined, [references], tokenize="none", force=True).score


def _curve(bench: Bench, name: str, command: Command, stops_at_goal: bool) -> Curve:
    """The trainer and its clock stand still while each checkpoint is scored."""
    curve: Curve = []
    folder = bench.fresh_folder()

    def score(seconds: float) -> bool:
        curve.append((seconds, _test_bleu(bench, folder / "checkpoint_last.pt")))
        print(f"{name}: epoch {len(curve)}, {seconds:.0f} s, BLEU {curve[-1][1]:.2f}", flush=True)
        return stops_at_goal and curve[-1][1] >= GOAL

    run([*command, "--save-dir", folder], "saved checkpoint", score)
    if name == "fairseq":
        (folder / "checkpoint_last.pt").replace(trained_model(bench))
    return curve


def bleu(bench: Bench) -> None:
    """seconds until the test set's BLEU is 37.5, once, with a plot; up to half an hour"""
    recipe = seqtrain("train", bench.data, "--cpu", "--recipe", "small-fast", "--precision")
    commands = {
        "fairseq": peer("fairseq_cli.train", bench.data, *SMALL, "--max-epoch", MOST_EPOCHS),
        **{f"seqtrain small-fast, {name}": [*recipe, name] for name in machine()[1]},
    }
    curves = {
        name: _curve(bench, name, command, stops_at_goal=name == "fairseq")
        for name, command in commands.items()
    }
    (bench.work / "bleu-by-time.json").write_text(json.dumps(curves))
    plot(curves, bench.work / "bleu-by-time.svg")

    reached = {name: next((s for s, b in c if b >= GOAL), None) for name, c in curves.items()}
    print(f"\n| time to BLEU {GOAL} | seconds | times sooner | last BLEU |")
    print("| --- | ---: | ---: | ---: |")
    for name, seconds in reached.items():
        base = reached["fairseq"]
        ratio = f"{base / seconds:.2f}" if base and seconds else ""
        shown = f"{seconds:.0f}" if seconds else "never"
        print(f"| {name} | {shown} | {ratio} | {curves[name][-1][1]:.2f} |", flush=True)


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in reversed(curves.items()):
        minutes, scores = [seconds / 60 for seconds, _ in curve], [score for _, score in curve]
        axes.plot(
            minutes, scores, "o-", markersize=4, label=name, c="gray" if name == "fairseq" else None
        )
    axes.axhline(GOAL, color="lightgray", linestyle="--", zorder=0)
    axes.set(xlabel=f"minutes ({machine()[0]})", ylabel="test BLEU", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})
