"""Reads records with named fields from JSON Lines, or from one JSON array."""

import json
from collections.abc import Iterator
from typing import Any

from seqtrain.corpus.documents import Document
from seqtrain.corpus.foreign import JSON
from seqtrain.corpus.formats import json_array
from seqtrain.corpus.rows import ReadContext
from seqtrain.io.nested import parse_json

Record = tuple[int, Any]
"""A line or row number, and what stands there. That should be a dictionary or a list."""

NESTED_KEYS = ("translation", "translations")
"""Hugging Face's data sets keep their texts under one of these keys."""
_JSONL_REMEDY = "Give each line one JSON object with the texts."


def read_json(document: Document, context: ReadContext) -> Iterator[Record]:
    if json_array.is_array(document):
        return ((line, flatten(item)) for line, item in json_array.read_items(document, context))
    return _read_lines(document, context)


def _read_lines(document: Document, context: ReadContext) -> Iterator[Record]:
    path = document.name
    for number, line in enumerate(document.lines(context), 1):
        if not line.strip():
            context.skip("empty rows", path, number)
            continue
        if number == 1 and line.strip() == "{":
            raise JSON.error(path)
        if context.skips_malformed and context.reject_if_damaged([line], path, number):
            continue
        try:
            record = parse_json(line)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            context.reject(problem, _JSONL_REMEDY, path, number, line)
        except ValueError as error:
            context.reject(f"{error}.", _JSONL_REMEDY, path, number, line)
        else:
            yield number, flatten(record)


def flatten(record: Any) -> Any:
    """Return the texts by language from a Hugging Face record, and any other record unchanged."""
    for key in NESTED_KEYS if isinstance(record, dict) else ():
        if isinstance(nested := record.get(key), dict):
            languages, texts = nested.get("language"), nested.get("translation")
            if isinstance(languages, list) and isinstance(texts, list):  # They vary by row.
                return dict(zip(map(str, languages), texts, strict=False))
            return nested
    return record
