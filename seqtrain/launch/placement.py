"""Which workers of a job this command runs, on which devices, and where the job's store is."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import torch

from seqtrain.backends.cuda import open_device
from seqtrain.config.devices import DeviceOptions, DistributedOptions
from seqtrain.errors import InputError
from seqtrain.launch.rendezvous import LOOPBACK, Address

logger = logging.getLogger(__name__)

_MAX_LOCAL_WORKERS = 1024  # as for --nprocs-per-node

_FLAGS_THAT_LIMIT_WORKERS = {"distributed_world_size", "nprocs_per_node", "distributed_no_spawn"}


@dataclass(frozen=True)
class Placement:
    size: int
    """The job's world size."""
    ranks: range
    """The workers that this command runs."""
    address: Address = field(default_factory=Address)
    serves: bool = True
    """Whether this command opens the store."""
    first_local: int = 0
    """The number, among the workers of this host, of the first of `ranks`."""
    local_size: int = 1
    """The workers on this host, whoever started them."""
    num_commands: int = 1
    """If more than 1, each of that many commands chooses its own number of workers. `size` and
    `ranks` then assume that all choose alike, until `with_counts` corrects them."""

    @property
    def command_index(self) -> int:
        return self.ranks.start // len(self.ranks)


def count_gpus(options: DeviceOptions) -> int:
    return 0 if options.cpu else torch.cuda.device_count()


def choose_device(options: DeviceOptions, index: int = 0) -> torch.device:
    gpus = count_gpus(options)
    if not gpus:
        return torch.device("cpu")
    if index >= gpus:
        raise InputError(
            f"a worker needs GPU {index}, but only {gpus} are visible.",
            "Start fewer workers on this host, or check CUDA_VISIBLE_DEVICES.",
        )
    device = torch.device("cuda", index)
    open_device(device)
    return device


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def requested_port(options: DistributedOptions) -> int:
    """--distributed-port, or 0 for none."""
    return max(options.distributed_port or 0, 0)  # fairseq writes "none" as -1


def place(options: DistributedOptions, environment: Mapping[str, str], gpus: int) -> Placement:
    """An address on the command line comes first, then torchrun's variables, then SLURM's."""
    method = options.distributed_init_method
    if method not in (None, "env://"):
        placement = _by_flags(options, gpus)
    elif method or _is_torchrun_job(environment):
        placement = _by_torchrun(environment)
    elif _is_slurm_job(options, environment):
        placement = _by_slurm(options, environment, gpus)
    else:
        placement = _on_one_host(options, gpus)
    if placement.num_commands == 1:
        _check(placement, options)
    return placement


def with_counts(
    placement: Placement, counts: Sequence[int], options: DistributedOptions
) -> Placement:
    """Given how many workers each command starts."""
    first = sum(counts[: placement.command_index])
    ranks = range(first, first + len(placement.ranks))
    placement = replace(placement, size=sum(counts), ranks=ranks, num_commands=1)
    _check(placement, options)
    return placement


def warn_of_unused_gpus(workers: Sequence[tuple[str, int]], options: DistributedOptions) -> None:
    """Each worker gives its host and the GPUs that it sees. Flags that ask for fewer are heeded."""
    if options.given & _FLAGS_THAT_LIMIT_WORKERS:
        return
    used, visible = Counter(host for host, _ in workers), dict(sorted(workers))
    if idle := [host for host, gpus in visible.items() if used[host] < gpus]:
        others = f", and {len(idle) - 1} more hosts leave some unused" if idle[1:] else ""
        logger.warning(
            f"{idle[0]} uses {used[idle[0]]} of its {visible[idle[0]]} GPUs{others}."
            " Start one process for each GPU, or unset RANK and WORLD_SIZE if nothing needs them."
        )


def _check(placement: Placement, options: DistributedOptions) -> None:
    ranks, size = placement.ranks, placement.size
    if options.distributed_world_size not in (None, size):
        raise InputError(
            f"--distributed-world-size is {options.distributed_world_size},"
            f" but the job was started with {size} workers.",
            "Leave the flag out.",
        )
    if not 0 <= ranks.start < ranks.stop <= size:
        raise InputError(
            f"this command would run ranks {ranks.start} to {ranks.stop - 1} in a job of {size}.",
            "Check --distributed-world-size, --distributed-rank and --nprocs-per-node.",
        )
    if options.distributed_rank not in (0, ranks.start):
        raise InputError(
            f"--distributed-rank is {options.distributed_rank}, but without"
            f" --distributed-init-method this command runs rank {ranks.start}.",
            "Add --distributed-init-method tcp://HOST:PORT, or leave the rank out.",
        )
    if options.nprocs_per_node not in (None, len(ranks), placement.local_size):
        raise InputError(
            f"--nprocs-per-node is {options.nprocs_per_node},"
            f" but the job has {placement.local_size} workers on this host.",
            "Leave the flag out, or add --distributed-init-method for a job of several hosts.",
        )
    if options.device_id and len(ranks) > 1:
        raise InputError(
            f"--device-id names one GPU, but this command starts {len(ranks)} workers.",
            "Add --distributed-world-size 1, or choose GPUs with CUDA_VISIBLE_DEVICES.",
        )


def _on_one_host(options: DistributedOptions, gpus: int) -> Placement:
    default = 1 if options.distributed_no_spawn else options.nprocs_per_node or gpus or 1
    size = options.distributed_world_size or default
    if size > 1 and options.distributed_no_spawn:
        raise InputError(
            "--distributed-no-spawn leaves nobody to start the other workers.",
            "Add --distributed-init-method, or start the job with torchrun or srun.",
        )
    if 0 < gpus < size:
        raise InputError(
            f"--distributed-world-size is {size}, but {gpus} GPUs are visible.",
            "Lower it and raise --update-freq to keep the batch, or add"
            " --distributed-init-method for a job of several hosts.",
        )
    if size > _MAX_LOCAL_WORKERS:
        raise InputError(
            f"--distributed-world-size is {size}, but a host runs at most {_MAX_LOCAL_WORKERS:,}.",
            "Add --distributed-init-method for a job of several hosts.",
        )
    return Placement(size, range(size), Address(port=requested_port(options)), local_size=size)


def _by_flags(options: DistributedOptions, gpus: int) -> Placement:
    address = _tcp_address(options.distributed_init_method or "")
    size, first = options.distributed_world_size or gpus or 1, options.distributed_rank
    count = 1 if options.distributed_no_spawn else options.nprocs_per_node or min(gpus, size) or 1
    local_size = size if address.is_loopback else count
    return Placement(
        size, range(first, first + count), address, serves=first == 0, local_size=local_size
    )


def _tcp_address(method: str) -> Address:
    try:
        url = urlsplit(method)
        if url.scheme == "tcp" and url.hostname and url.port:
            return Address(url.hostname, url.port)
    except ValueError:
        pass
    raise InputError(
        f"--distributed-init-method is {method!r}, but must be tcp://HOST:PORT or env://.",
        "HOST is the host of rank 0, and PORT a free port there.",
    )


def _is_torchrun_job(environment: Mapping[str, str]) -> bool:
    """enroot and sites' wrappers copy srun's numbers into torchrun's variables, also for a task
    that is meant to use all GPUs of its host. Such a job is SLURM's."""
    own = environment.get("RANK"), environment.get("WORLD_SIZE")
    of_slurm = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_NUM_TASKS")
    return None not in own and (own != of_slurm or "TORCHELASTIC_RUN_ID" in environment)


def _by_torchrun(environment: Mapping[str, str]) -> Placement:
    size, rank = _number(environment, "WORLD_SIZE"), _number(environment, "RANK")
    if size == 1:
        return Placement(1, range(rank, rank + 1))
    address = Address(_text(environment, "MASTER_ADDR"), _number(environment, "MASTER_PORT"))
    serves = rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Placement(
        size,
        range(rank, rank + 1),
        address,
        serves=serves,
        first_local=_number(environment, "LOCAL_RANK", default=0),
        local_size=_number(environment, "LOCAL_WORLD_SIZE", default=1),
    )


def _is_slurm_job(options: DistributedOptions, environment: Mapping[str, str]) -> bool:
    """Several tasks of one srun. A batch script has SLURM_NTASKS too, but is a single process."""
    several = _number(environment, "SLURM_STEP_NUM_TASKS", 1) > 1
    return several and options.distributed_world_size != 1


def _by_slurm(options: DistributedOptions, environment: Mapping[str, str], gpus: int) -> Placement:
    """A task is one worker, unless it is alone on its host: then it starts one for each GPU."""
    tasks, task = _number(environment, "SLURM_STEP_NUM_TASKS"), _number(environment, "SLURM_PROCID")
    hosts = _number(environment, "SLURM_STEP_NUM_NODES")
    first = LOOPBACK if hosts == 1 else first_host(_text(environment, "SLURM_STEP_NODELIST"))
    # The default lies below the ports that Linux hands out, and differs between jobs and steps.
    job = _number(environment, "SLURM_JOB_ID") * 16 + _number(environment, "SLURM_STEP_ID", 0)
    port = requested_port(options) or _number(environment, "MASTER_PORT", 15000 + job % 15000)
    address = Address(environment.get("MASTER_ADDR", first), port)
    if tasks > hosts or options.distributed_no_spawn or options.distributed_world_size == tasks:
        return Placement(
            tasks,
            range(task, task + 1),
            address,
            serves=task == 0,
            first_local=_number(environment, "SLURM_LOCALID"),
            local_size=math.ceil(tasks / hosts),
        )
    count = options.nprocs_per_node or gpus or 1
    ranks = range(task * count, (task + 1) * count)
    return Placement(
        tasks * count, ranks, address, serves=task == 0, local_size=count, num_commands=tasks
    )


def first_host(node_list: str) -> str:
    """The first name in SLURM's notation: gpu07 for `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _text(environment: Mapping[str, str], name: str) -> str:
    if not environment.get(name):
        raise InputError(
            f"the environment describes a job of several workers, but lacks {name}.",
            "Set it, or start the job with torchrun or srun.",
        )
    return environment[name]


def _number(environment: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environment.get(name):
        return default
    text = _text(environment, name)
    if not (text.isascii() and text.isdigit()):
        raise InputError(f"the environment variable {name} is {text!r}, not a whole number.")
    return int(text)
