"""`seqtrain COMMAND`: finds the command and turns its errors into exit statuses."""

import difflib
import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from seqtrain import __version__
from seqtrain.errors import InputError, Interrupted, RunError, SeqtrainError

# Each is a module of this package with `main(argv)` and its `Settings`.
COMMANDS = {
    "demo": "run the whole workflow on a built-in synthetic corpus",
    "preprocess": "turn parallel text into a data directory",
    "train": "train a model",
    "validate": "measure a checkpoint's loss on a subset",
    "generate": "decode a subset and score it",
    "interactive": "decode standard input, in fairseq's format",
    "translate": "plain text in, plain text out, line for line",
    "score": "BLEU and chrF of a translation",
    "average": "average checkpoints",
    "export": "hand a model to another runtime",
    "compare": "hold two runs against each other",
    "check": "run one job under several set-ups and compare them",
    "plot": "draw the curves of runs",
}


def main(argv: Sequence[str]) -> int:
    return exit_status_of(lambda: dispatch(argv))


def console_main() -> NoReturn:
    sys.exit(main(sys.argv[1:]))


def exit_status_of(command: Callable[[], object]) -> int:
    """Run a command. Only a bug of ours gets past this, with its traceback."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller, who wants none of it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        command()
        sys.stdout.flush()
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except SeqtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE  # the reader left, as `head` does
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = error.filename or "the output"
        print(f"error: {place}: cannot be written: {error.strerror}.", file=sys.stderr)
        return RunError.exit_status
    finally:
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python's last flush would complain of it, and change the exit status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def dispatch(argv: Sequence[str]) -> None:
    if not argv:
        raise InputError("no command was given.", _overview())
    if argv[0] in ("-h", "--help"):
        print(_overview())
    elif argv[0] == "--version":
        print(f"seqtrain {__version__}")
    elif argv[0] in COMMANDS:
        import_module(f"seqtrain.cli.{argv[0]}").main(argv[1:])
    else:
        nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1)
        hint = f"Did you mean `seqtrain {nearest[0]}`?" if nearest else _overview()
        raise InputError(f"there is no command {argv[0]!r}.", hint)


def _overview() -> str:
    rows = "\n".join(f"  {name:<12} {job}" for name, job in COMMANDS.items())
    return (
        f"usage: seqtrain COMMAND [flags]\n\n{rows}\n\n`seqtrain COMMAND --help` lists its flags."
    )
