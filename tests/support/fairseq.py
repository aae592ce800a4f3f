"""Runs the real fairseq, in the environment that scripts/test builds for it."""

import os
import subprocess

import pytest

FAIRSEQ_PYTHON = os.environ.get("SEQTRAIN_FAIRSEQ_PYTHON", "")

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
