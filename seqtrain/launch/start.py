"""Starts a job's workers, each with its backend. Imports wait until the device is known."""

from collections.abc import Callable

from seqtrain.backends.base import Backend
from seqtrain.config.devices import DeviceOptions, DistributedOptions

Work = Callable[[Backend], None]


def run_native(work: Work, options: DistributedOptions) -> None:
    """Run `work` on the CPU or on GPUs: here, in new processes, or in a job that others began."""
    from seqtrain.launch.native import run_workers

    run_workers(work, options)


def run_xla(work: Work, options: DistributedOptions) -> None:
    from seqtrain.launch.xla import run_replicas

    run_replicas(work, options)


def single_backend(options: DeviceOptions) -> Backend:
    """One device in this process, with no signal handlers: for decoding and validation."""
    if options.wants_xla:
        from seqtrain.launch.xla import single_backend

        return single_backend(options)

    from seqtrain.backends.base import SingleProcess
    from seqtrain.backends.native import native_backend
    from seqtrain.launch.placement import choose_device

    return native_backend(choose_device(options), SingleProcess(), options)
