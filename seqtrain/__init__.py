"""A trainer for translation Transformers. What this module exports is the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError

if TYPE_CHECKING:
    from seqtrain.cli.train import cli_main, main_gpu, main_tpu, parse_args
    from seqtrain.decode.translate import Translator, load

__version__ = "0.1.0"
__all__ = [
    "GateError",
    "InputError",
    "Interrupted",
    "RunError",
    "SeqtrainError",
    "Translator",
    "cli_main",
    "load",
    "main_gpu",
    "main_tpu",
    "parse_args",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands that need no torch start without it."""
    if name in ("Translator", "load"):
        return getattr(import_module("seqtrain.decode.translate"), name)
    if name in __all__:
        return getattr(import_module("seqtrain.cli.train"), name)
    raise AttributeError(f"module 'seqtrain' has no attribute {name!r}")
