"""fairseq's flags that only tune its own speed or memory. They are accepted, and do nothing."""

from dataclasses import dataclass
from typing import Any, Literal

from seqtrain.config.options import Options, option

_ONE_PROCESS = "this command is one process"


def no_op(default: Any, reason: str, **spec: Any) -> Any:
    return option(default, f"no effect: {reason}", **spec)


@dataclass(kw_only=True)
class _EveryCommand(Options):
    """Accepted for fairseq's sake."""

    empty_cache_freq: int = no_op(0, "device memory is left to torch")
    fp16_no_flatten_grads: bool = no_op(False, "the layout of gradients changes no result")
    on_cpu_convert_precision: bool = no_op(False, "where weights are cast changes no result")
    reset_logging: bool = no_op(False, "there is no Hydra to take the log back from")
    use_plasma_view: bool = no_op(False, "data files are mapped into memory")
    plasma_path: str | None = no_op(None, "data files are mapped into memory", metavar="PATH")


@dataclass(kw_only=True)
class _WithBatches(_EveryCommand):
    """Accepted for fairseq's sake."""

    required_seq_len_multiple: int = no_op(1, "padding changes no result")


@dataclass(kw_only=True)
class NoOpOptions(_WithBatches):
    """Accepted for fairseq's sake."""

    use_old_adam: bool = no_op(False, "there is one Adam, and it has fairseq's formula")
    fixed_validation_seed: int | None = no_op(None, "validation draws nothing at random")
    write_checkpoints_asynchronously: bool = no_op(
        False, "checkpoints are always written in the background", aliases=["--save-async"]
    )
    load_checkpoint_on_all_dp_ranks: bool = no_op(False, "every worker reads the checkpoint")
    min_params_to_wrap: int = no_op(100_000_000, "fully_sharded always shards each layer")
    not_fsdp_flatten_parameters: bool = no_op(False, "fully_sharded never flattens parameters")


@dataclass(kw_only=True)
class InferenceNoOpOptions(_WithBatches):
    """Accepted for fairseq's sake."""

    distributed_world_size: int = no_op(1, _ONE_PROCESS)
    ddp_backend: str | None = no_op(None, _ONE_PROCESS, metavar="NAME")
    bucket_cap_mb: float = no_op(25.0, _ONE_PROCESS)
    find_unused_parameters: bool = no_op(False, _ONE_PROCESS)
    fast_stat_sync: bool = no_op(False, _ONE_PROCESS)
    broadcast_buffers: bool = no_op(False, _ONE_PROCESS)
    all_gather_list_size: int = no_op(16384, _ONE_PROCESS)


@dataclass(kw_only=True)
class PreprocessNoOpOptions(_EveryCommand):
    """Accepted for fairseq's sake."""

    log_format: Literal["tqdm", "simple", "json", "none"] | None = no_op(None, "nothing is trained")
    log_interval: int = no_op(100, "nothing is trained")
    all_gather_list_size: int = no_op(16384, "nothing is trained")
