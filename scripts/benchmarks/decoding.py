"""Beam search on the test set, with one model in every runtime."""

import re
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.processes import Command, Finished, peer, run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.workloads import SMALL, Bench, read_lines

BEAM = 5


def trained_model(bench: Bench) -> Path:
    """A fairseq checkpoint of the small workload. The measure `bleu` leaves one."""
    return bench.work / "small.pt"


def hypotheses(finished: Finished) -> list[str]:
    fields = [line.split("\t") for _, line in finished.lines if line.startswith("H-")]
    return [text for _, _, text in sorted(fields, key=lambda parts: int(parts[0][2:]))]


def decoding(bench: Bench) -> None:
    """beam 5 on the test set, beside fairseq and CTranslate2"""
    model, converted = trained_model(bench), bench.fresh_folder()
    if not model.exists():
        folder = bench.fresh_folder()
        run(seqtrain("train", bench.data, *SMALL, "--pack", "--max-epoch", 5, "--save-dir", folder))
        last = folder / "checkpoint_last.pt"
        run(seqtrain("export", "--path", last, "--format", "fairseq", "--output", model))
        shutil.rmtree(folder)
    export = ("--format", "ctranslate2", "--data", bench.data, "--output", converted)
    run(seqtrain("export", "--path", model, *export))
    expected: list[str] = []

    def lap(command: Command) -> Lap:
        finished = run(command)
        found = hypotheses(finished)
        expected[:] = expected or found
        same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
        (rate,) = re.findall(r"([\d.]+) sentences/s", "\n".join(line for _, line in finished.lines))
        remark = f"{same} of {len(found)} as fairseq's; whole process {finished.seconds:.1f} s"
        return Lap(float(rate), finished.megabytes, remark)

    search = (bench.data, "--path", model, "--cpu", "--beam", BEAM)
    engine = (sys.executable, "-m", __name__, converted, bench.pieces("test", bench.source))
    commands = {
        **{
            f"fairseq, batches of {size}": peer(
                "fairseq_cli.generate", *search, "--num-workers", 0, "--batch-size", size
            )
            for size in (64, 128, 256)
        },
        "seqtrain": seqtrain("generate", *search),
        "CTranslate2, 1 × 2 threads": [*engine, 1, 2],
        "CTranslate2, 2 × 1 thread": [*engine, 2, 1],
    }
    contenders = {name: partial(lap, command) for name, command in commands.items()}
    race(f"beam {BEAM}", "sentences/s", contenders, bench.repeats)


def _ctranslate2(model: str, text: str, workers: str, threads: str) -> None:
    import ctranslate2

    translator = ctranslate2.Translator(
        model, compute_type="float32", inter_threads=int(workers), intra_threads=int(threads)
    )
    sentences = [line.split() for line in read_lines(Path(text))]
    began = time.perf_counter()
    results = translator.translate_batch(sentences, max_batch_size=32, beam_size=BEAM)
    rate = len(sentences) / (time.perf_counter() - began)
    for number, result in enumerate(results):
        print(f"H-{number}\t0\t{' '.join(result.hypotheses[0])}")
    print(f"{rate:.2f} sentences/s")


if __name__ == "__main__":
    _ctranslate2(*sys.argv[1:])
