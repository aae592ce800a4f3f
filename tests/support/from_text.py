"""Runs the part of `train` that prepares its text."""

from pathlib import Path
from unittest import mock

from seqtrain.preprocess import cache
from tests.support.commands import TINY
from tests.support.plans import plan_of

UNSIZED_JOB = [*TINY, "-s", "en", "-t", "de", "--data-cache", "cache", "--max-update", "1"]
JOB = [*UNSIZED_JOB, "--batch-size", "32"]


def prepare(work, *flags):
    """Return the report that `train` logs. `work.last` is the prepared directory."""
    with mock.patch.object(cache, "logger") as logger:
        plan = plan_of(*JOB, *flags)
    work.last = Path(plan.data.location)
    return "\n".join(call.args[0] % call.args[1:] for call in logger.info.call_args_list)
