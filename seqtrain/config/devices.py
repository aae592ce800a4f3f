"""Options for a job's devices, how they are used, and how its workers find each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from seqtrain.config.conditions import Condition, any_of, choice
from seqtrain.config.declarations import no_op, option
from seqtrain.config.effects import Effect
from seqtrain.config.options import Options
from seqtrain.errors import InputError

# In torch_xla, each of these makes every fp32 tensor half precision, even master weights and sums.
BF16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
FP16_VARIABLES = ("XLA_USE_FP16", "XLA_DOWNCAST_FP16")


def is_on(variable: str, environment: Mapping[str, str]) -> bool:
    return environment.get(variable, "").lower() not in ("", "0", "false")


def environment_asks_for_bf16() -> bool:
    return any(is_on(variable, os.environ) for variable in BF16_VARIABLES)


XLA = Condition("XLA", ("tpu", "num_cores", "use_gpu"), lambda settings: settings.wants_xla)
FULLY_SHARDED = choice("ddp_backend", "fully_sharded")
USE_ZERO_SHARDING = "Use --zero-sharding os instead, which works with every option."
_XLA_PLACES_WORKERS = "XLA's runtime numbers its own workers, so leave the flag out."
_XLA_COMPILES = "XLA compiles every step itself, so leave the flag out."


@dataclass(kw_only=True)
class DeviceOptions(Options):
    """Devices."""

    affects = Effect.NONE

    cpu: bool = option(
        False,
        "use the CPU even where there is a GPU",
        excludes=XLA,
        replaces=["tpu", "num_cores"],
        advice="Leave one out. To run XLA on the CPU, set PJRT_DEVICE=CPU and leave out --cpu.",
    )
    tpu: bool = option(False, "use TPUs, through XLA", replaces=["cpu"])
    use_gpu: bool = option(False, "use GPUs, or else the CPU, despite --tpu and --num-cores")
    num_cores: int | None = option(
        None,
        "use XLA devices: 1 means one, any other number every TPU device there is"
        " (or that many replicas, with PJRT_DEVICE=CPU)",
        at_least=1,
        at_most=100_000,
        replaces=["cpu"],
    )
    matmul_precision: Literal["highest", "high", "medium"] = option(
        "highest",
        "how fp32 matrix products may round their inputs: not at all, to about TF32, or to bf16;"
        " no effect on the CPU",
    )
    portable_attention_dropout: bool = no_op(False, "every device draws the same attention dropout")
    cuda_graphs: bool = option(
        False,
        "on a GPU, replay CUDA graphs even with --compile or very large batches. Other training "
        "and the search are replayed by default, unless --no-cuda-graphs",
        excludes=[XLA, FULLY_SHARDED, any_of("sparse_embed_grad"), any_of("probe_layers")],
    )
    no_c_kernels: bool = option(
        False,
        "on the CPU, use torch's operations in place of our C kernels",
        excludes=XLA,
        advice=_XLA_COMPILES,
    )

    @property
    def allows_cuda_graphs(self) -> bool:
        return self.cuda_graphs or "cuda_graphs" not in self.given

    @property
    def wants_xla(self) -> bool:
        return (self.tpu or self.num_cores is not None) and not self.use_gpu


@dataclass(kw_only=True)
class DistributedOptions(DeviceOptions):
    """Many workers."""

    affects = Effect.NONE

    distributed_world_size: int | None = option(
        None,
        "workers on all hosts together (default: what torchrun or SLURM started,"
        " else one for each visible GPU, else 1)",
        at_least=1,
        at_most=100_000,
    )
    distributed_init_method: str | None = option(
        None,
        "address where the workers rendezvous; the host of worker 0 listens there",
        metavar="tcp://HOST:PORT",
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    distributed_rank: int = option(
        0,
        "with --distributed-init-method, the rank of this host's first worker",
        at_least=0,
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    distributed_port: int | None = option(
        None, "the port where workers meet (default: a free one; under SLURM, one from the job id)"
    )
    nprocs_per_node: int | None = option(
        None,
        "workers that this command starts, in a job of several hosts"
        " (default: one for each visible GPU, else 1)",
        aliases=["--distributed-num-procs"],
        at_least=1,
        at_most=1024,
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    distributed_no_spawn: bool = option(
        False,
        "run as a single worker on --device-id, and start no others",
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    device_id: int | None = option(
        None,
        "the GPU to use when the command is a single worker",
        aliases=["--local-rank"],
        at_least=0,
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    distributed_backend: Literal["nccl", "gloo"] | None = option(
        None,
        "the library that exchanges gradients (default: nccl on GPUs, gloo on the CPU)",
        excludes=XLA,
        advice=_XLA_PLACES_WORKERS,
    )
    distributed_timeout: float = option(
        300.0,
        "end the job within this many seconds if a worker is missing or dead; a slow worker never "
        "ends it",
        above=0,
    )
    heartbeat_timeout: float = option(
        -1.0, "end the job when a live worker keeps the others waiting this many seconds; -1: never"
    )
    collective_timeout: float = option(
        600.0,
        "end the job when all workers have waited this many seconds for a collective;"
        " time in which any of them saves, validates or compiles does not count; -1: never",
    )
    ddp_backend: Literal["pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "fully_sharded"] = option(
        "pytorch_ddp",
        "fully_sharded spreads weights, gradients and optimiser state over the workers (FSDP2);"
        " the others all mean plain data parallelism",
    )
    zero_sharding: Literal["none", "os"] = option(
        "none",
        "os shards the optimiser's state over the workers",
        excludes=[XLA, FULLY_SHARDED],
        advice="Leave it out. On XLA, --spmd shards the state, and fully_sharded does so itself.",
    )
    no_reshard_after_forward: bool = option(
        False,
        "with fully_sharded, trade memory for traffic: keep a layer's weights until its backward"
        " pass, and its gradient until the update",
        needs=FULLY_SHARDED,
    )
    bucket_cap_mb: float = option(25.0, "megabytes of gradients in one all-reduce", above=0)
    bf16_gradient_exchange: bool = option(
        False,
        "send gradients between CPU or GPU workers in bf16: half the bytes, for slow links",
        excludes=XLA,
    )
    spmd: bool = option(
        False, "on XLA, run one program over all devices, with sharded optimiser state"
    )
    find_unused_parameters: bool = no_op(False, "unused parameters are always allowed")
    gradient_as_bucket_view: bool = no_op(False, "gradients are always stored in buckets")
    fp32_reduce_scatter: bool = no_op(False, "gradients are summed in fp32 by default")
    broadcast_buffers: bool = no_op(False, "no buffer changes in training")
    fast_stat_sync: bool = no_op(False, "statistics are always sent as one tensor")
    all_gather_list_size: int = no_op(16384, "messages between workers have no limit")

    @property
    def fully_sharded(self) -> bool:
        return self.ddp_backend == "fully_sharded"

    def check(self) -> None:
        if self.distributed_port is not None and not -1 <= self.distributed_port < 2**16:
            raise InputError(
                f"--distributed-port is {self.distributed_port}, which is not a valid port."
            )
        if self.fully_sharded and self.wants_xla:
            problem = "--ddp-backend fully_sharded does not work with XLA."
            raise InputError(problem, "Use --spmd to shard there.")


@dataclass(kw_only=True)
class SpeedOptions(Options):
    """Speed."""

    affects = Effect.NONE

    compile: bool = option(
        False,
        "train the layers and the loss through torch.compile",
        excludes=XLA,
        advice=_XLA_COMPILES,
    )
    no_gpu_kernels: bool = option(
        False, "on a GPU, use neither our Triton kernels nor variable-length attention"
    )
    profile: bool = option(
        False, "time ten updates; write profile.txt and trace.json to the save directory"
    )
