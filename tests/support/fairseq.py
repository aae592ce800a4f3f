"""Runs the real fairseq, in the environment that scripts/test builds for it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

FAIRSEQ_PYTHON = os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON", "")
RUN_COMMANDS = Path(__file__).parents[1] / "oracle/run_commands.py"

needs_fairseq = pytest.mark.skipif(
    not FAIRSEQ_PYTHON, reason="SEQTRAIN_FAIRSEQ_PYTHON is not set; scripts/test sets it"
)


def fairseq_python(*words, stdin=""):
    """Standard output of fairseq's interpreter."""
    done = subprocess.run(
        [FAIRSEQ_PYTHON, *map(str, words)], input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def fairseq(command, *words, stdin=""):
    """Standard output of `fairseq-COMMAND`."""
    return fairseq_python("-m", f"fairseq_cli.{command}", *words, stdin=stdin)


def fairseq_commands(jobs, program=(RUN_COMMANDS,)):
    """Run each [output file, command, words...]. Another `program` must run RUN_COMMANDS itself."""
    fairseq_python(*program, stdin=json.dumps([list(map(str, job)) for job in jobs]))
