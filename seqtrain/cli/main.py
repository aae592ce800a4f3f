"""Runs `seqtrain COMMAND`."""

import difflib
from collections.abc import Sequence

from seqtrain.cli.commands import COMMANDS, run_command
from seqtrain.cli.exit_status import exit_status_of
from seqtrain.errors import InputError
from seqtrain.version import __version__


def main(argv: Sequence[str]) -> int:
    return exit_status_of(lambda: _dispatch(argv))


def _dispatch(argv: Sequence[str]) -> None:
    if not argv:
        raise InputError("no command was given.", _overview())
    if argv[0] in ("-h", "--help"):
        print(_overview())
    elif argv[0] == "--version":
        print(f"seqtrain {__version__}")
    elif argv[0] in COMMANDS:
        run_command(argv[0], argv[1:])
    else:
        nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1)
        hint = f"Did you mean `seqtrain {nearest[0]}`?" if nearest else _overview()
        raise InputError(f"there is no command {argv[0]!r}.", hint)


def _overview() -> str:
    rows = "\n".join(f"  {name:<12} {command.summary}" for name, command in COMMANDS.items())
    more = "`seqtrain COMMAND -h` shows examples, and --help lists all of its flags."
    return f"usage: seqtrain COMMAND [flags]\n\n{rows}\n\n{more}"
