"""`seqtrain train`, and the same as functions."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from seqtrain.cli.exit_status import exit_status_of
from seqtrain.cli.overwrites import refuse_overwrites
from seqtrain.config.options import with_home
from seqtrain.config.sources import given_values, parse_train_settings
from seqtrain.config.train import TrainSettings
from seqtrain.errors import explaining_system_errors
from seqtrain.imports import importing
from seqtrain.metrics.training_log import log_file, training_log

if TYPE_CHECKING:
    from seqtrain.backends.base import Backend
    from seqtrain.plan.job import JobPlan


def parse_args(argv: Sequence[str] | None = None) -> TrainSettings:
    """Read and check these words, or sys.argv. Raises InputError."""
    return parse_train_settings(sys.argv[1:] if argv is None else argv)


def main_gpu(args: TrainSettings) -> None:
    """Train on every visible GPU, or on the CPU. Raises a SeqtrainError unless all went well."""
    with importing("torch"):
        from seqtrain.launch.start import run_native

    plan = _plan(given_values(args) | ({"use_gpu": True} if args.wants_xla else {}))
    run_native(partial(run_worker, plan), plan.config.distributed)


def main_tpu(args: TrainSettings) -> None:
    """Train on XLA devices, through xmp.spawn. Raises a SeqtrainError unless all went well."""
    with importing("torch"):
        from seqtrain.launch.start import run_xla

    plan = _plan(given_values(args) | ({} if args.wants_xla else {"tpu": True, "use_gpu": False}))
    run_xla(partial(run_worker, plan), plan.config.distributed)


def _plan(flags: Mapping[str, Any]) -> "JobPlan":
    asked = TrainSettings(given=frozenset(flags), **flags)
    refuse_overwrites(asked)
    with importing("torch"):
        from seqtrain.plan.job import plan_job

    with explaining_system_errors(), training_log(asked, with_home(asked.log_file)):
        plan = plan_job(flags)
        with training_log(
            asked, log_file(plan.settings)
        ):  # Only a sound job gets a save directory.
            return plan


def run_worker(plan: "JobPlan", backend: "Backend") -> None:
    from seqtrain.parity.probe import LayerProbe
    from seqtrain.train.job import train

    update = plan.settings.probe_layers
    train(plan, backend, callbacks=[] if update is None else [LayerProbe(update)])


def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    (main_tpu if args.wants_xla else main_gpu)(args)


def cli_main(argv: Sequence[str] | None = None) -> None:
    """Train as the command line says. On failure, print why and exit with its status."""
    if status := exit_status_of(partial(main, sys.argv[1:] if argv is None else argv)):
        sys.exit(status)
