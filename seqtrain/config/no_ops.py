"""fairseq's flags that only tune its own speed or memory. They are accepted, and do nothing."""

from dataclasses import dataclass
from typing import Any

from seqtrain.config.options import Options, option


def no_op(default: Any, reason: str, **spec: Any) -> Any:
    return option(default, f"no effect: {reason}", **spec)


@dataclass(kw_only=True)
class CommonNoOpOptions(Options):
    """Accepted for fairseq's sake."""

    empty_cache_freq: int = no_op(0, "device memory is left to torch")


@dataclass(kw_only=True)
class NoOpOptions(CommonNoOpOptions):
    """Accepted for fairseq's sake."""

    use_old_adam: bool = no_op(False, "there is one Adam, and it has fairseq's formula")
    fp16_no_flatten_grads: bool = no_op(False, "the layout of gradients changes no result")
    write_checkpoints_asynchronously: bool = no_op(
        False, "checkpoints are always written in the background", aliases=["--save-async"]
    )
