"""Conditions on a command's settings, which an option can need or exclude."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(words: Iterable[str]) -> str:
    """Join words as a sentence would: "a", "a or b", "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class Condition:
    description: str
    """The end of a sentence such as "--momentum needs ..."."""
    names: tuple[str, ...]
    """The options that the condition reads. It applies only to commands that have them all."""
    holds: Callable[[Any], object]
    is_choice: bool = False
    """Whether the condition is that one option has certain values."""


def any_of(*names: str) -> Condition:
    """One of these options has a value other than None, False, 0 or an empty one."""
    return Condition(
        listed(map(flag_of, names)),
        names,
        lambda settings: any(getattr(settings, name) for name in names),
    )


def choice(name: str, *values: str) -> Condition:
    """The option has one of these values."""
    return Condition(
        f"{flag_of(name)} {listed(values)}",
        (name,),
        lambda settings: getattr(settings, name) in values,
        is_choice=True,
    )
