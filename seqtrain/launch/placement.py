"""Decides which workers this command runs, on which devices, and where the job's store is."""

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

_MAX_LOCAL_WORKERS = 1024  # --nprocs-per-node has the same limit.
_FLAGS_THAT_LIMIT_WORKERS = {"distributed_world_size", "nprocs_per_node", "distributed_no_spawn"}


@dataclass(frozen=True)
class Placement:
    size: int
    """The job's world size."""
    ranks: range
    """The workers that this command runs."""
    address: Address = field(default_factory=Address)
    opens_store: bool = True
    first_local_rank: int = 0
    """The index of this command's first worker among all workers on this host."""
    local_size: int = 1
    """The number of workers on this host, including those of other commands."""
    num_commands: int = 1
    """How many commands each choose their own number of workers. If there are several, `size`
    and `ranks` assume equal numbers until `with_worker_counts` corrects them."""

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
    """Return --distributed-port, or 0 if it is not set."""
    return max(options.distributed_port or 0, 0)  # In fairseq, -1 means that it is not set.


def place(options: DistributedOptions, environment: Mapping[str, str], gpus: int) -> Placement:
    """Use the address in the flags if there is one, or else torchrun's or SLURM's variables."""
    method = options.distributed_init_method
    if method not in (None, "env://"):
        placement = _from_flags(options, gpus)
    elif method or _is_torchrun_job(environment):
        placement = _from_torchrun(environment)
    elif _is_slurm_job(options, environment):
        placement = _from_slurm(options, environment, gpus)
    else:
        placement = _on_one_host(options, gpus)
    if placement.num_commands == 1:
        _check_flags_agree(placement, options)
    return placement


def with_worker_counts(
    placement: Placement, counts: Sequence[int], options: DistributedOptions
) -> Placement:
    """Correct the size and the ranks, given how many workers each command starts."""
    first = sum(counts[: placement.command_index])
    ranks = range(first, first + len(placement.ranks))
    placement = replace(placement, size=sum(counts), ranks=ranks, num_commands=1)
    _check_flags_agree(placement, options)
    return placement


def warn_of_unused_gpus(workers: Sequence[tuple[str, int]], options: DistributedOptions) -> None:
    """`workers` holds each worker's host name and the number of GPUs that it sees."""
    if options.given & _FLAGS_THAT_LIMIT_WORKERS:
        return
    used, visible = Counter(host for host, _ in workers), dict(sorted(workers))
    if idle := [host for host, gpus in visible.items() if used[host] < gpus]:
        others = f", and {len(idle) - 1} more hosts leave some unused" if idle[1:] else ""
        logger.warning(
            f"{idle[0]} uses {used[idle[0]]} of its {visible[idle[0]]} GPUs{others}."
            " Start one process for each GPU, or unset RANK and WORLD_SIZE if nothing needs them."
        )


def _check_flags_agree(placement: Placement, options: DistributedOptions) -> None:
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
            "with --distributed-no-spawn, nothing starts the other workers.",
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


def _from_flags(options: DistributedOptions, gpus: int) -> Placement:
    address = _tcp_address(options.distributed_init_method or "")
    size, first = options.distributed_world_size or gpus or 1, options.distributed_rank
    count = 1 if options.distributed_no_spawn else options.nprocs_per_node or min(gpus, size) or 1
    local_size = size if address.is_loopback else count
    return Placement(
        size, range(first, first + count), address, opens_store=first == 0, local_size=local_size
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
    """enroot and other wrappers copy srun's rank and size into torchrun's variables, even for a
    task that should use all GPUs of its host. Such a job counts as a SLURM job."""
    given = environment.get("RANK"), environment.get("WORLD_SIZE")
    from_slurm = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_NUM_TASKS")
    return None not in given and (given != from_slurm or "TORCHELASTIC_RUN_ID" in environment)


def _from_torchrun(environment: Mapping[str, str]) -> Placement:
    size, rank = _read_int(environment, "WORLD_SIZE"), _read_int(environment, "RANK")
    if size == 1:
        return Placement(1, range(rank, rank + 1))
    address = Address(_read_text(environment, "MASTER_ADDR"), _read_int(environment, "MASTER_PORT"))
    has_other_hosts = _read_int(environment, "GROUP_WORLD_SIZE", default=1) > 1
    address = replace(address, spans_hosts=has_other_hosts and not address.is_loopback)
    opens_store = rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Placement(
        size,
        range(rank, rank + 1),
        address,
        opens_store=opens_store,
        first_local_rank=_read_int(environment, "LOCAL_RANK", default=0),
        local_size=_read_int(environment, "LOCAL_WORLD_SIZE", default=1),
    )


def _is_slurm_job(options: DistributedOptions, environment: Mapping[str, str]) -> bool:
    """Look for several tasks of one srun. A batch script has SLURM_NTASKS, but is one process."""
    several = _read_int(environment, "SLURM_STEP_NUM_TASKS", 1) > 1
    return several and options.distributed_world_size != 1


def _from_slurm(
    options: DistributedOptions, environment: Mapping[str, str], gpus: int
) -> Placement:
    """A task is one worker, unless it is alone on its host: then it starts one for each GPU."""
    tasks, task = (
        _read_int(environment, "SLURM_STEP_NUM_TASKS"),
        _read_int(environment, "SLURM_PROCID"),
    )
    hosts = _read_int(environment, "SLURM_STEP_NUM_NODES")
    first = LOOPBACK if hosts == 1 else first_host(_read_text(environment, "SLURM_STEP_NODELIST"))
    # The default lies below the ports that Linux hands out, and differs between jobs and steps.
    job = _read_int(environment, "SLURM_JOB_ID") * 16 + _read_int(environment, "SLURM_STEP_ID", 0)
    port = requested_port(options) or _read_int(environment, "MASTER_PORT", 15000 + job % 15000)
    address = Address(environment.get("MASTER_ADDR", first), port)
    address = replace(address, spans_hosts=hosts > 1 and not address.is_loopback)
    if tasks > hosts or options.distributed_no_spawn or options.distributed_world_size == tasks:
        return Placement(
            tasks,
            range(task, task + 1),
            address,
            opens_store=task == 0,
            first_local_rank=_read_int(environment, "SLURM_LOCALID"),
            local_size=math.ceil(tasks / hosts),
        )
    count = options.nprocs_per_node or gpus or 1
    ranks = range(task * count, (task + 1) * count)
    return Placement(
        tasks * count, ranks, address, opens_store=task == 0, local_size=count, num_commands=tasks
    )


def first_host(node_list: str) -> str:
    """Return the first host of a SLURM node list, such as gpu07 for `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _read_text(environment: Mapping[str, str], name: str) -> str:
    if not environment.get(name):
        raise InputError(
            f"the environment describes a job of several workers, but lacks {name}.",
            "Set it, or start the job with torchrun or srun.",
        )
    return environment[name]


def _read_int(environment: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environment.get(name):
        return default
    text = _read_text(environment, name)
    if not (text.isascii() and text.isdigit()):
        raise InputError(f"the environment variable {name} is {text!r}, not a whole number.")
    return int(text)
