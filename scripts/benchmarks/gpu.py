"""The big workload on one GPU: Transformer big, 32,768 types, generated pairs of 30 tokens."""

import argparse
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.processes import run, seqtrain
from benchmarks.races import Lap, race
from benchmarks.training import for_updates, ours, steady_rate

_TYPES, _WARM_UP = 32_768, 5
_BIG = """
    --arch transformer_vaswani_wmt_en_de_big --share-all-embeddings --optimizer adam --lr 0.0001
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --pack --bf16 --log-format json
    --distributed-world-size 1
"""


def _generate(folder: Path, tokens: int) -> Path:
    rng, words = random.Random(0), [f"w{number}" for number in range(_TYPES - 4)]
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    lengths = [rng.randint(15, 43) for _ in range(tokens // 25)]
    for side in ("src", "tgt"):
        lines = (" ".join(rng.choices(words, k=n + rng.randint(-3, 3))) + "\n" for n in lengths)
        (folder / f"train.{side}").write_text("".join(lines))
    flags = ("-s", "src", "-t", "tgt", "--joined-dictionary", "--srcdict", folder / "dict.txt")
    run(
        seqtrain(
            "preprocess", *flags, "--trainpref", folder / "train", "--destdir", folder / "data"
        )
    )
    return folder / "data"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark_gpu", description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=32_768, help="the default needs 80 GB")
    parser.add_argument("--updates", type=int, default=30, help="timed, after 5 of warm-up")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=6, help="in the encoder, and in the decoder")
    parser.add_argument(
        "--flags",
        action="append",
        help="seqtrain's flags for one contender, as in --flags=--compile; may be repeated",
    )
    given = parser.parse_args()
    width, updates = given.width, _WARM_UP + given.updates
    sizes = {
        "embed-dim": width,
        "ffn-embed-dim": 4 * width,
        "attention-heads": width // 64,
        "layers": given.layers,
    }
    job = [*_BIG.split(), "--max-tokens", given.max_tokens, *for_updates(_WARM_UP, given.updates)]
    job += [f"--{side}-{name}={n}" for side in ("encoder", "decoder") for name, n in sizes.items()]

    def plain() -> Lap:
        numbers = (_TYPES, width, given.layers, given.max_tokens, _WARM_UP, updates)
        finished = run([sys.executable, "-m", "benchmarks.plain_transformer", *numbers])
        return Lap(steady_rate(finished), finished.megabytes)

    with tempfile.TemporaryDirectory() as scratch:
        data = _generate(Path(scratch), given.max_tokens * updates)

        def lap(flags: str) -> Lap:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            finished, operations = ours(data, folder, [*job, *flags.split()])
            rate = steady_rate(finished)
            return Lap(rate, finished.megabytes, f"{rate * operations / 1e12:.3g} model TFLOP/s")

        choices = given.flags or ["", "--compile", "--compile --cuda-graphs"]
        own = {f"seqtrain {flags}".strip(): partial(lap, flags) for flags in choices}
        race("big workload", "tokens/s", {"plain PyTorch": plain, **own}, repeats=1)


if __name__ == "__main__":
    main()
