"""The names of a save directory's files. Those of the checkpoints are fairseq's."""

import re
from collections.abc import Iterable

from seqtrain.config.checkpoint import LAST
from seqtrain.metrics.metrics_file import FILE_NAME as METRICS

BEST = "checkpoint_best.pt"
BY_EPOCH = r"checkpoint(\d+)\.pt"
BY_UPDATE = r"checkpoint_\d+_(\d+)\.pt"
CONFIG = "config.toml"
RESOLVED_CONFIG = "config.resolved.toml"
"""This takes the place of config.toml where that file is the user's own."""
RUN_FILES = (METRICS, CONFIG, RESOLVED_CONFIG)
EARLIER_RUNS = "earlier"
"""The folder that takes the files which another job in the same save directory would replace."""


def by_score(metric: str = "") -> str:
    return rf"checkpoint\.best_{re.escape(metric) or '.+'}_(-?\d+\.\d{{3}})\d+\.pt"


def finished_name(num_updates: int) -> str:
    return f"checkpoint_finished_{num_updates}.pt"


def is_checkpoint(name: str) -> bool:
    """Whether training gives this name to the checkpoints that it can resume from."""
    patterns = (BY_EPOCH, BY_UPDATE, by_score())
    return name in (LAST, BEST) or any(re.fullmatch(pattern, name) for pattern in patterns)


def is_model(name: str) -> bool:
    """Whether training gives this name to any model."""
    return is_checkpoint(name) or bool(re.fullmatch(r"checkpoint_finished_\d+\.pt", name))


def numbered(names: Iterable[str], pattern: str) -> list[tuple[float, str]]:
    """Return (number, name) for each name that matches `pattern`, the largest number first."""
    matches = (re.fullmatch(pattern, name) for name in names)
    return sorted(((float(match[1]), match[0]) for match in matches if match), reverse=True)
