"""Options that only the XLA backend reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from seqtrain.config.options import Options, option

# In torch_xla each turns every fp32 tensor into a half one, master weights and sums too.
BF16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
FP16_VARIABLES = ("XLA_USE_FP16", "XLA_DOWNCAST_FP16")


def is_on(variable: str, environment: Mapping[str, str]) -> bool:
    return environment.get(variable, "").lower() not in ("", "0", "false")


def environment_asks_for_bf16() -> bool:
    return any(is_on(variable, os.environ) for variable in BF16_VARIABLES)


@dataclass(kw_only=True)
class XlaOptions(Options):
    """XLA and TPUs."""

    compilation_cache: str | None = option(
        None,
        "keep XLA's compiled graphs in this local directory for a restarted job"
        " (torch_xla 2.9.0 fails to load them, and compiles again); no effect on other devices",
        metavar="DIR",
    )
