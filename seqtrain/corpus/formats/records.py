"""Reads records with named fields: the lines of JSON Lines, and the rows of Parquet."""

import json
import os
from collections.abc import Iterator
from typing import Any

from seqtrain.corpus.documents import Document, library_errors
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError, import_extra
from seqtrain.io.nested import parse_json
from seqtrain.io.text import UNDECODABLE, check_expansion

Record = tuple[int, Any]
"""A line or row number, and what stands there. That should be a dictionary or a list."""

_NESTED_KEYS = ("translation", "translations")
"""Hugging Face's data sets keep their texts under one of these keys."""
_BATCH_ROWS = 512
_JSONL_REMEDY = "Give each line one JSON object with the texts."


def read_jsonl(document: Document, context: ReadContext) -> Iterator[Record]:
    path = document.name
    for number, line in enumerate(document.lines(context), 1):
        if not line.strip():
            context.skip("empty rows", path, number)
            continue
        if number == 1 and (line.strip() in ("[", "{") or line.replace(" ", "").startswith("[{")):
            problem = "this looks like one JSON document, not JSON Lines."
            remedy = "Write one object a line, for example with: jq -c '.[]'"
            raise InputError(problem, remedy, path, number)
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
            yield number, _flatten(record)


def read_parquet(document: Document, context: ReadContext) -> Iterator[Record]:
    path = document.name
    parquet = import_extra("pyarrow.parquet", f"reading the Parquet file {path}")
    with document.seekable() as file, library_errors(path, "a Parquet table"):
        size = file.seek(0, os.SEEK_END)
        table = parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(path, size, sum(group.total_byte_size for group in groups))
        done = unpacked = 0
        names = _text_columns(table.schema_arrow)
        for batch in table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
            unpacked += batch.nbytes  # The sizes above count a repeated value only once.
            check_expansion(path, size, unpacked)
            for number, record in enumerate(_records_of(batch), done + 1):
                if record is None:
                    context.reject("this is not UTF-8.", "Repair it.", path, number, UNDECODABLE)
                else:
                    yield number, _flatten(record)
            done += len(batch)


def _text_columns(schema: Any) -> list[str] | None:
    """Leave out recordings and lists, which are large, and times, which may overflow in Python."""
    from pyarrow import types

    nested = [f.name for f in schema if f.name in _NESTED_KEYS and types.is_nested(f.type)]
    plain = [f.name for f in schema if not (types.is_nested(f.type) or types.is_temporal(f.type))]
    return nested[:1] or plain or None


def _records_of(batch: Any) -> list[dict[str, Any] | None]:
    """Convert the rows to dictionaries. A row that is not UTF-8 becomes None."""
    try:
        return batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [None]
        return [row for index in range(len(batch)) for row in _records_of(batch.slice(index, 1))]


def _flatten(record: Any) -> Any:
    """Return the texts by language from a Hugging Face record, and any other record unchanged."""
    for key in _NESTED_KEYS if isinstance(record, dict) else ():
        if isinstance(nested := record.get(key), dict):
            languages, texts = nested.get("language"), nested.get("translation")
            if isinstance(languages, list) and isinstance(texts, list):  # They vary by row.
                return dict(zip(map(str, languages), texts, strict=False))
            return nested
    return record
