"""Runs the real commands, in this process (quick) or in a new one."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from seqtrain.cli.main import main

ROOT = Path(__file__).parents[2]

TINY_MODEL = [
    *("--arch", "transformer_tiny", "--encoder-embed-dim", "32", "--decoder-embed-dim", "32"),
    *("--encoder-layers", "1", "--decoder-layers", "1"),
]
ADAM = ["--optimizer", "adam", "--adam-betas", "(0.9,0.98)", "--lr", "0.003"]
TINY = [*TINY_MODEL, *ADAM]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def _checked(outcome, status):
    assert status is None or outcome.status == status, outcome.out[-3000:] + outcome.err[-3000:]
    return outcome


def _stream(content=b""):
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", write_through=True)


def seqtrain(*words, status=0, stdin=b""):
    """Run a command here, and assert its exit status unless that is None."""
    out, err = _stream(), _stream()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "stdin", _stream(stdin)),
    ):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
    texts = (stream.buffer.getvalue().decode() for stream in (out, err))
    return _checked(Outcome(code, *texts), status)


def child_environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


def seqtrain_process(*words, status=0, stdin=b"", env=None, python=sys.executable, timeout=500):
    """Run a command in a process of its own."""
    done = subprocess.run(
        [python, "-m", "seqtrain", *map(str, words)],
        input=stdin,
        capture_output=True,
        env=child_environment(**(env or {})),
        timeout=timeout,
    )
    return _checked(Outcome(done.returncode, done.stdout.decode(), done.stderr.decode()), status)


def record(save_dir, kind):
    """The lines of one kind in a run's record."""
    lines = (Path(save_dir) / "metrics.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def curve(save_dir, key="loss"):
    return [entry[key] for entry in record(save_dir, "train")]
