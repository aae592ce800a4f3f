"""The text of `seqtrain COMMAND -h`, which fits on a screen of 24 lines and 80 columns."""

import inspect
import re
import textwrap

from seqtrain.config.declarations import Declaration, by_name
from seqtrain.config.options import Options

_WIDTH = 79
_END_OF_FIRST_CLAUSE = re.compile(r"[;:.] | \(")


def introduction(settings: type[Options]) -> str:
    """Return what the command does, and its examples. --help opens with this too."""
    paragraphs = inspect.cleandoc(settings.__doc__ or "").split("\n\n")
    description = "\n".join(_wrapped(paragraph) for paragraph in paragraphs)
    examples = textwrap.indent(inspect.cleandoc(settings.examples), "  ")
    return f"{description}\n\nexamples:\n{examples}" if examples else description


def short_help(settings: type[Options], usage: str, program: str) -> str:
    common = [by_name(settings)[name] for name in settings.common_flags]
    width = max((len(_spellings(declaration)) for declaration in common), default=0)
    rows = [
        _wrapped(_END_OF_FIRST_CLAUSE.split(each.spec.help)[0], f"  {_spellings(each):<{width}}  ")
        for each in common
    ]
    last = f"common flags (`{program} --help` has them all):"
    return "\n".join([usage.rstrip(), introduction(settings), "", last, *rows])


def _spellings(declaration: Declaration) -> str:
    letters = [alias for alias in declaration.spec.aliases if not alias.startswith("--")]
    return ", ".join([*letters, declaration.flag])


def _wrapped(text: str, first: str = "") -> str:
    rest = " " * len(first)
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
