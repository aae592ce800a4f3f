"""Readers for the values of flags. Each raises ValueError with the reason."""

import ast
import json
import math
from typing import Any


def boolean(word: str) -> bool:
    if word.lower() not in ("true", "false", "1", "0"):
        raise ValueError("expected True or False")
    return word.lower() in ("true", "1")


def integer(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise ValueError("expected a whole number") from None


def number(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        raise ValueError("expected a number") from None
    if math.isnan(value):
        raise ValueError("expected a number")
    return value


def _items(word: str) -> list[str]:
    """The parts of `1,2`, `(1, 2)` or `[1, 2]`."""
    return word.strip().strip("()[]").rstrip(", ").split(",")


def integers(word: str) -> list[int]:
    return [integer(item) for item in _items(word)]


def numbers(word: str) -> list[float]:
    return [number(item) for item in _items(word)]


def number_pair(word: str) -> list[float]:
    pair = numbers(word)
    if len(pair) != 2:
        raise ValueError("expected two numbers, such as '(0.9, 0.98)'")
    return pair


def mapping(word: str) -> dict[str, Any]:
    """A JSON object, or the Python literal that fairseq's --model-overrides takes."""
    try:
        value = json.loads(word)
    except ValueError:
        try:
            value = ast.literal_eval(word)
        except (ValueError, SyntaxError, TypeError):
            value = None
    if not isinstance(value, dict):
        raise ValueError("""expected a JSON object, such as '{"beam": 5}'""")
    return value
