"""Whether the portable dropout regularises as well as torch's.

Run as a process, this is `seqtrain` with torch's generator behind every mask.
"""

import json
import sys
from typing import Any

from benchmarks.processes import run, seqtrain
from benchmarks.workloads import Bench, read_lines

# Few pairs and many epochs, so that the model overfits unless dropout stops it.
_PAIRS = 3000
_JOB = """
    --cpu --arch transformer_small --encoder-layers 2 --decoder-layers 2 --share-all-embeddings
    --optimizer adam --adam-betas (0.9,0.98) --lr 0.004 --lr-scheduler hold_decay
    --warmup-updates 50 --pack --max-tokens 1024 --max-epoch 12 --validate-interval 12 --no-save
"""
_DROPOUTS = ("--dropout", 0.2, "--attention-dropout", 0.1, "--activation-dropout", 0.1)


def dropout(bench: Bench) -> None:
    """validation loss with our dropout, with torch's and with none; --repeats seeds of each"""
    folder = bench.fresh_folder().parent
    for language in (bench.source, bench.target):
        lines = read_lines(bench.corpus / f"train.{language}")[:_PAIRS]
        (folder / f"train.{language}").write_text("\n".join(lines), encoding="utf-8")
    texts = ("--trainpref", folder / "train", "--validpref", bench.corpus / "valid")
    languages, data = ("-s", bench.source, "-t", bench.target), folder / "data"
    run(seqtrain("preprocess", *languages, *texts, "--spm-vocab-size", 1000, "--destdir", data))

    job = ("train", data, *_JOB.split())
    commands = {
        "portable": seqtrain(*job, *_DROPOUTS),
        "torch's": [sys.executable, "-m", __name__, *job, *_DROPOUTS, "--no-c-kernels"],
        "none": seqtrain(*job, "--dropout", 0),
    }
    print("\n| dropout | validation loss by seed |\n| --- | --- |")
    for name, command in commands.items():
        losses = []
        for seed in range(1, 2 if name == "none" else bench.repeats + 1):
            out = bench.fresh_folder()
            run([*command, "--seed", seed, "--save-dir", out])
            entries = map(json.loads, read_lines(out / "metrics.jsonl"))
            losses.append([entry["loss"] for entry in entries if entry["kind"] == "valid"][-1])
        print(f"| {name} | {', '.join(f'{loss:.3f}' for loss in losses)} |", flush=True)


def _main_with_torch_dropout() -> int:
    from unittest import mock

    import torch

    from seqtrain.cli.main import main
    from seqtrain.ops.eager import EagerOps

    def drawn(_: Any, offsets: torch.Tensor, width: int, rate: float, dtype: torch.dtype) -> Any:
        return torch.empty(*offsets.shape, width, dtype=dtype).bernoulli_(1 - rate)

    torch.manual_seed(int(sys.argv[sys.argv.index("--seed") + 1]))
    with mock.patch.object(EagerOps, "keep_mask", drawn):
        return main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(_main_with_torch_dropout())
