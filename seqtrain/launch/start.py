"""Starts a job's workers, each with its backend. It imports only the chosen device's code."""

from collections.abc import Callable

from seqtrain.backends.base import Backend
from seqtrain.config.devices import DeviceOptions, DistributedOptions

Work = Callable[[Backend], None]


def run_native(work: Work, options: DistributedOptions) -> None:
    """Run `work` on each of this command's CPU or GPU workers."""
    from seqtrain.launch.native import run_workers

    run_workers(work, options)


def run_xla(work: Work, options: DistributedOptions) -> None:
    from seqtrain.launch.xla import run_replicas

    run_replicas(work, options)


def single_backend(options: DeviceOptions) -> Backend:
    """Open one device in this process, for decoding or validation. It sets no signal handlers."""
    if options.wants_xla:
        from seqtrain.launch.xla import single_backend

        return single_backend(options)

    from seqtrain.backends.base import SingleProcess
    from seqtrain.backends.native import native_backend
    from seqtrain.launch.placement import choose_device

    return native_backend(choose_device(options), SingleProcess(), options)
