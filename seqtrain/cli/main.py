"""`seqtrain COMMAND`: finds the command and turns its errors into exit statuses."""

import difflib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from seqtrain import __version__
from seqtrain.cli.commands import COMMANDS
from seqtrain.errors import InputError, Interrupted, SeqtrainError, explaining_system_errors


def main(argv: Sequence[str]) -> int:
    return exit_status_of(lambda: dispatch(argv))


def console_main() -> NoReturn:
    sys.exit(main(sys.argv[1:]))


def exit_status_of(command: Callable[[], object]) -> int:
    """Run a command. Only a bug of ours gets past this, with its traceback."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller, who wants none of it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    _buffer_standard_output()
    try:
        with explaining_system_errors():
            command()
            sys.stdout.flush()
    except SeqtrainError as error:
        with suppress(OSError):  # standard error may be on the disk that is full
            print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE  # the reader left, as `head` does
    finally:
        _drop_unwritable_output()
    return 0


def _buffer_standard_output() -> None:
    """Under PYTHONUNBUFFERED, a write to a full disk may store a part and raise no error."""
    out = sys.__stdout__
    if out is not None and out is sys.stdout and isinstance(out.buffer, io.RawIOBase):
        sys.stdout = open(  # noqa: SIM115
            out.fileno(), "w", buffering=1, encoding=out.encoding, errors=out.errors, closefd=False
        )


def _drop_unwritable_output() -> None:
    """Python's last flush would complain of it, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def dispatch(argv: Sequence[str]) -> None:
    if not argv:
        raise InputError("no command was given.", _overview())
    if argv[0] in ("-h", "--help"):
        print(_overview())
    elif argv[0] == "--version":
        print(f"seqtrain {__version__}")
    elif argv[0] in COMMANDS:
        COMMANDS[argv[0]].run(argv[1:])
    else:
        nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1)
        hint = f"Did you mean `seqtrain {nearest[0]}`?" if nearest else _overview()
        raise InputError(f"there is no command {argv[0]!r}.", hint)


def _overview() -> str:
    rows = "\n".join(f"  {name:<12} {command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: seqtrain COMMAND [flags]\n\n{rows}\n\n`seqtrain COMMAND --help` lists its flags."
    )
