"""From segmented text to a data directory."""

from functools import partial

from benchmarks.processes import Command, peer, run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.workloads import SUBSETS, Bench, read_lines


def preprocess(bench: Bench) -> None:
    """the whole preprocess command, on text that is in pieces already"""
    pairs = sum(len(read_lines(bench.pieces(subset, bench.source))) for subset in SUBSETS)

    def lap(command: Command) -> Lap:
        flags = (*bench.text_flags(bench.work), "--joined-dictionary", "--workers", 2)
        finished = run([*command, *flags, "--destdir", bench.fresh_folder()])
        return Lap(pairs / finished.seconds, finished.megabytes, f"{finished.seconds:.1f} s")

    commands = {"fairseq": peer("fairseq_cli.preprocess"), "seqtrain": seqtrain("preprocess")}
    contenders = {name: partial(lap, command) for name, command in commands.items()}
    race("preprocess", "pairs/s", contenders, bench.repeats)
