"""Pairs from JSON Lines: {"en": ..., "de": ...}, the same under "translation", or [src, tgt]."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.preprocess.rows import Reading, Row, chosen, one_line, quoted

_Chooser = Callable[[tuple[str, ...]], tuple[int, int] | None]
_REMEDY = "Give each line one JSON object with both texts; --columns SRC TGT names their keys."


def read_jsonl(path: str, reading: Reading) -> Iterator[Row]:
    choose = lru_cache(maxsize=64)(partial(chosen, reading=reading))
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            reading.skip("empty rows", path, number)
            continue
        if number == 1 and (line.strip() in ("[", "{") or line.replace(" ", "").startswith("[{")):
            raise InputError(
                "this looks like one JSON document, not JSON Lines.",
                "Write one object a line, for example with: jq -c '.[]'",
                path,
                number,
            )
        try:
            source, target = _texts(json.loads(line), choose)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            reading.malformed(problem, _REMEDY, path, number, line)
        except (ValueError, RecursionError) as error:
            reading.malformed(f"{error}.", _REMEDY, path, number, line)
        else:
            yield number, source, target


def _texts(record: object, choose: _Chooser) -> tuple[str, str]:
    if isinstance(record, list) and len(record) == 2:
        return _text(record[0], "the source"), _text(record[1], "the target")
    if not isinstance(record, dict):
        raise ValueError("expected an object, or a list of source and target")
    if isinstance(record.get("translation"), dict):
        record = record["translation"]
    keys = tuple(record)
    if (places := choose(keys)) is None:
        raise ValueError(f"the keys ({quoted(keys)}) do not name source and target, once each")
    source, target = (_text(record[keys[place]], keys[place]) for place in places)
    return source, target


def _text(value: object, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a surrogate pair, which is no character") from None
    return one_line(value)
