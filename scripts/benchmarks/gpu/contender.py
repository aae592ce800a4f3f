"""Runs one command of seqtrain or of fairseq, and then prints the GPU's peak memory."""

import argparse
import dataclasses
import importlib
import os
import sys
from importlib.machinery import FileFinder
from typing import Any
from unittest import mock

import torch


def _seqtrain(words: list[str]) -> int:
    from seqtrain.cli.main import main

    return main(words)


def _fairseq(folder: str, words: list[str]) -> int:
    """fairseq 0.12.2 runs unchanged, once Python and torch behave as they did in its day."""
    sys.path.insert(0, folder)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    mock.patch.object(FileFinder, "find_module", _find_module, create=True).start()
    with mock.patch.object(dataclasses, "dataclass", _lenient_dataclass):
        command = importlib.import_module(f"fairseq_cli.{words[0]}")
        layers = importlib.import_module("fairseq.modules.transformer_layer")
    # The encoder's fast path calls a private operator of torch, whose rules have changed.
    layers.TransformerEncoderLayerBase.can_use_fastpath = property(lambda _: False, lambda *_: None)
    # cuDNN's attention builds a plan for every new shape, so seqtrain turns it off too.
    torch.backends.cuda.enable_cudnn_sdp(False)
    sys.argv = words
    command.cli_main()
    return 0


def _find_module(finder: FileFinder, name: str) -> object:
    spec = finder.find_spec(name)
    return spec and spec.loader


def _lenient_dataclass(
    cls: Any = None, /, _dataclass: Any = dataclasses.dataclass, **options: Any
) -> Any:
    """From Python 3.11 on, a field's default must be hashable. fairseq's are dataclasses."""
    if cls is None:
        return lambda cls: _lenient_dataclass(cls, **options)
    made = _dataclass(cls, **options)
    made.__hash__ = made.__hash__ or object.__hash__
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fairseq", metavar="FOLDER", help="run the fairseq in this folder")
    parser.add_argument("--memory", type=float, help="the MiB that torch may take of the GPU")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.memory:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(given.memory * 2**20 / total)
    status = _fairseq(given.fairseq, given.words) if given.fairseq else _seqtrain(given.words)
    print(f"peak GPU memory: {torch.cuda.max_memory_reserved() / 2**20:.1f} MiB")
    sys.exit(status)


if __name__ == "__main__":
    main()
