"""Starts a job's workers, each with its backend. Imports wait until the device is known."""

from collections.abc import Callable

from seqtrain.backends.protocol import Backend
from seqtrain.config.devices import DeviceOptions, DistributedOptions

Work = Callable[[Backend], None]


def run_native(work: Work, options: DistributedOptions) -> None:
    """Run `work` on the CPU or on GPUs: here, in new processes, or in a job that others began."""
    from seqtrain.backends.distributed.launch import run_workers

    run_workers(work, options)


def run_xla(work: Work, options: DistributedOptions) -> None:
    from seqtrain.backends.xla.launch import run_replicas

    run_replicas(work, options)


def single_backend(options: DeviceOptions) -> Backend:
    """One device in this process, with no signal handlers: for decoding and validation."""
    if options.wants_xla:
        from seqtrain.backends.xla import launch

        return launch.single_backend(options)

    from seqtrain.backends.distributed.placement import choose_device
    from seqtrain.backends.native import NativeBackend
    from seqtrain.backends.team import Solo

    return NativeBackend(choose_device(options), Solo(), options)
