"""Parses JSON, TOML and the like, with a limit on how deeply their values nest.

Python's parsers recurse, and so does the code that later copies, pickles or prints a value.
"""

import json
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 100
_CONTAINERS = (dict, list, tuple)
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"


def parse_json(text: str | bytes) -> Any:
    """Do what `json.loads` does. Every fault in the text is a ValueError."""
    if len(text) <= 2 * MAX_DEPTH or _count_brackets(text) <= MAX_DEPTH:
        return json.loads(text)
    return parse_nested(json.loads, text)


def parse_nested(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    """Return `parse(text)`, or raise ValueError if its values nest too deeply."""
    try:
        value = parse(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (v.values() if isinstance(v, dict) else v for v in level if type(v) in _CONTAINERS)
        level = [item for group in groups for item in group if type(item) in _CONTAINERS]
        if not level:
            return value
    raise ValueError(_TOO_DEEP)


def _count_brackets(text: str | bytes) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")
