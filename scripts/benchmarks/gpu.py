"""Transformer big on one GPU, with 32,768 types and generated pairs of WMT's lengths.

tests: selftest and tests/gpu. usual: fairseq's flags. packed: the fastest way. decoding: beam 4.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.processes import run, seqtrain
from benchmarks.races import Contenders, Lap, race
from benchmarks.training import for_updates, ours, steady_rate
from seqtrain.parity.generated import generate_data, wmt_like_lengths

_PARTS = ("tests", "usual", "packed", "decoding")
_TYPES, _MEAN_LENGTH = 32_768, 29
_BIG = """
    --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam --lr 0.0001
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --log-format json
    --distributed-world-size 1
"""
_BEAM, _SENTENCES_A_BATCH, _OUTPUT_LENGTH = 4, 128, 29


class Benchmark:
    def __init__(self, given: argparse.Namespace, scratch: Path) -> None:
        self._given, self._scratch = given, scratch
        width = given.width
        sizes = {"embed-dim": width, "ffn-embed-dim": 4 * width, "attention-heads": width // 64}
        sizes["layers"] = given.layers
        sides = ("encoder", "decoder")
        self._model = [*_BIG.split(), *(f"--{s}-{k}={n}" for s in sides for k, n in sizes.items())]

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _data(self, pairs: int) -> Path:
        return generate_data(self._folder(), wmt_like_lengths(pairs), _TYPES)

    def _plain(self, mode: str, data: Path, **job: object) -> Lap:
        job |= {"data": str(data), "width": self._given.width, "layers": self._given.layers}
        finished = run(
            [sys.executable, "-m", "benchmarks.plain_transformer", mode, json.dumps(job)]
        )
        rate = steady_rate(finished) if mode == "train" else float(finished.lines[-1][1])
        return Lap(rate, finished.megabytes)

    def training(self, flags: str, max_tokens: int, updates: int, variants: list[str]) -> None:
        """The baseline takes fairseq's batches, which are sorted by length, of as many tokens."""
        warm_up = max(1, updates // 3)
        data = self._data(max_tokens * (warm_up + updates) // _MEAN_LENGTH)
        job = [
            *self._model,
            *flags.split(),
            "--max-tokens",
            max_tokens,
            *for_updates(warm_up, updates),
        ]

        def lap(variant: str) -> Lap:
            finished, operations = ours(data, self._folder(), [*job, *variant.split()])
            rate, log = steady_rate(finished), "\n".join(line for _, line in finished.lines)
            failed = "".join(
                f", without {n}" for n in re.findall(r"fused kernel for (\w+) fails", log)
            )
            return Lap(rate, finished.megabytes, f"{rate * operations / 1e12:.3g} TFLOP/s{failed}")

        plain = partial(
            self._plain,
            "train",
            data,
            fp16="--fp16" in flags,
            max_tokens=max_tokens,
            interval=warm_up,
            updates=warm_up + updates,
        )
        own = {f"seqtrain {v}".strip(): partial(lap, v) for v in self._given.flags or variants}
        title = f"{flags} --max-tokens {max_tokens}"
        race(title, "tokens/s", {"plain PyTorch, compiled": plain, **own}, repeats=1)

    def decoding(self, sentences: int) -> None:
        """An untrained model never ends a sentence, so both write a fixed number of tokens."""
        data, folder = self._data(sentences), self._folder()
        start = ["--max-tokens", 4096, "--disable-validation", "--stop-at-update", 0]
        run(seqtrain("train", data, *self._model, *start, "--save-dir", folder))

        def lap() -> Lap:
            search = ["--beam", _BEAM, "--min-len", _OUTPUT_LENGTH, "--max-len-b", _OUTPUT_LENGTH]
            job = ["--gen-subset", "train", "--batch-size", _SENTENCES_A_BATCH, "--fp16", "--quiet"]
            finished = run(seqtrain("generate", data, "--path", folder, *search, *job))
            log = "\n".join(line for _, line in finished.lines)
            rate = re.findall(r"([\d.,]+) sentences/s", log)[-1].replace(",", "")
            return Lap(float(rate), finished.megabytes)

        plain = partial(
            self._plain,
            "decode",
            data,
            rows=_SENTENCES_A_BATCH,
            beam=_BEAM,
            steps=_OUTPUT_LENGTH + 1,
        )
        contenders: Contenders = {"plain PyTorch, compiled": plain, "seqtrain": lap}
        race(f"beam {_BEAM}, fp16", "sentences/s", contenders, repeats=1)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark_gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--max-tokens", type=int, help="default: 3584, and packed 32768 (80 GB)")
    parser.add_argument("--updates", type=int, help="timed, after a third as many (300; packed 60)")
    parser.add_argument("--sentences", type=int, default=6000, help="to decode")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=6, help="in the encoder, and in the decoder")
    parser.add_argument(
        "--flags",
        action="append",
        help="seqtrain's flags for one contender, as in --flags=--compile; may be repeated",
    )
    given = parser.parse_args()
    parts, statuses = given.parts or _PARTS, [0]
    if unknown := set(parts) - set(_PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(_PARTS)}")
    if "tests" in parts:
        for words in (["seqtrain", "selftest"], ["pytest", "-q", "tests/gpu"]):
            statuses.append(subprocess.run([sys.executable, "-m", *words]).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark, variants = Benchmark(given, Path(scratch)), ["", "--no-gpu-kernels"]
        if "usual" in parts:
            benchmark.training("--fp16", given.max_tokens or 3584, given.updates or 300, variants)
        if "packed" in parts:
            variants = [*variants, "--no-cuda-graphs"]
            benchmark.training(
                "--pack --bf16", given.max_tokens or 32_768, given.updates or 60, variants
            )
        if "decoding" in parts:
            benchmark.decoding(given.sentences)
    sys.exit(max(statuses))


if __name__ == "__main__":
    main()
