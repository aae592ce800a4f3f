"""A trainer for translation Transformers. What this module exports is the public Python API."""

from importlib import import_module

from seqtrain.version import __version__

TYPE_CHECKING = False  # Even `typing` would delay the moment from which a command handles Ctrl-C.
if TYPE_CHECKING:
    from typing import Any

    from seqtrain.cli.train import cli_main, main_gpu, main_tpu, parse_args
    from seqtrain.config.plugins import register_architecture
    from seqtrain.decode.translate import Translator, load
    from seqtrain.errors import GateError, InputError, Interrupted, RunError, SeqtrainError
    from seqtrain.train.criterions import Criterion, register_criterion

__all__ = [
    "Criterion",
    "GateError",
    "InputError",
    "Interrupted",
    "RunError",
    "SeqtrainError",
    "Translator",
    "__version__",
    "cli_main",
    "load",
    "main_gpu",
    "main_tpu",
    "parse_args",
    "register_architecture",
    "register_criterion",
]
_MODULES = {
    **dict.fromkeys(
        ("GateError", "InputError", "Interrupted", "RunError", "SeqtrainError"), "seqtrain.errors"
    ),
    **dict.fromkeys(("cli_main", "main_gpu", "main_tpu", "parse_args"), "seqtrain.cli.train"),
    **dict.fromkeys(("Translator", "load"), "seqtrain.decode.translate"),
    **dict.fromkeys(("Criterion", "register_criterion"), "seqtrain.train.criterions"),
    "register_architecture": "seqtrain.config.plugins",
}


def __getattr__(name: str) -> "Any":
    """Import on first use, so that commands that need no torch start without it."""
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'seqtrain' has no attribute {name!r}")
