"""`seqtrain train`, and the same as functions."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from seqtrain.cli.main import exit_status_of
from seqtrain.config.resolve import given_values, parse_train_settings
from seqtrain.config.train import TrainConfig, TrainSettings
from seqtrain.imports import importing

if TYPE_CHECKING:
    from seqtrain.backends.base import Backend


def parse_args(argv: Sequence[str] | None = None) -> TrainSettings:
    """Checked settings from these words, or from sys.argv. Raises InputError."""
    return parse_train_settings(sys.argv[1:] if argv is None else argv)


def main_gpu(args: TrainSettings) -> None:
    """Train on every visible GPU, or on the CPU. Raises a SeqtrainError unless all went well."""
    with importing("torch"):
        from seqtrain.launch.start import run_native
        from seqtrain.train.configure import configure

    cfg = configure(given_values(args) | ({"use_gpu": True} if args.wants_xla else {}))
    run_native(partial(run_worker, cfg), cfg.distributed)


def main_tpu(args: TrainSettings) -> None:
    """Train on XLA devices, through xmp.spawn. Raises a SeqtrainError unless all went well."""
    with importing("torch"):
        from seqtrain.launch.start import run_xla
        from seqtrain.train.configure import configure

    cfg = configure(
        given_values(args) | ({} if args.wants_xla else {"tpu": True, "use_gpu": False})
    )
    run_xla(partial(run_worker, cfg), cfg.distributed)


def run_worker(cfg: TrainConfig, backend: "Backend") -> None:
    from seqtrain.parity.probe import LayerProbe
    from seqtrain.train.job import train

    update = cfg.probe.probe_layers
    train(cfg, backend, callbacks=[] if update is None else [LayerProbe(update)])


def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    (main_tpu if args.wants_xla else main_gpu)(args)


def cli_main(argv: Sequence[str] | None = None) -> None:
    """Train as the command line says. On failure, print why and exit with its status."""
    if status := exit_status_of(partial(main, sys.argv[1:] if argv is None else argv)):
        sys.exit(status)
