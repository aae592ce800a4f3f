"""Records with named fields: the lines of JSON Lines, and the rows of Parquet."""

import itertools
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from seqtrain.corpus import columns
from seqtrain.corpus.documents import Document, library_errors
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError, import_extra
from seqtrain.io.text import UNDECODABLE, check_expansion

_Records = Iterator[tuple[int, Any]]

_NESTED = ("translation", "translations")
"""Where Hugging Face's data sets keep their texts."""
_BATCH_ROWS = 512
_JSONL_REMEDY = "Give each line one JSON object with the texts."


def read_jsonl(document: Document, context: ReadContext) -> Iterator[Row]:
    """A line is {"en": ..., "de": ...}, the same under "translation", or [source, target]."""
    return _read_fields(_json_records(document, context), document.name, context, sparse=False)


def read_parquet(document: Document, context: ReadContext) -> Iterator[Row]:
    return _read_fields(_parquet_records(document, context), document.name, context, sparse=True)


def _json_records(document: Document, context: ReadContext) -> _Records:
    path = document.name
    lines = document.lines(context.options.encoding, mark_damage=context.lenient)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            context.skip("empty rows", path, number)
            continue
        if number == 1 and (line.strip() in ("[", "{") or line.replace(" ", "").startswith("[{")):
            raise InputError(
                "this looks like one JSON document, not JSON Lines.",
                "Write one object a line, for example with: jq -c '.[]'",
                path,
                number,
            )
        if context.lenient and context.is_damaged([line], path, number):
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            context.malformed(problem, _JSONL_REMEDY, path, number, line)
        except (ValueError, RecursionError) as error:
            context.malformed(f"{error}.", _JSONL_REMEDY, path, number, line)
        else:
            yield number, record


def _parquet_records(document: Document, context: ReadContext) -> _Records:
    parquet = import_extra("pyarrow.parquet", f"reading the Parquet file {document.name}")
    with document.seekable() as file, library_errors(document.name, "a Parquet table"):
        size = file.seek(0, os.SEEK_END)
        table = parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(document.name, size, sum(group.total_byte_size for group in groups))
        done = unpacked = 0
        names = _text_columns(table.schema_arrow)
        for batch in table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
            unpacked += batch.nbytes  # A value that many rows repeat is stored once.
            check_expansion(document.name, size, unpacked)
            for number, record in enumerate(_rows_of(batch), done + 1):
                if record is None:
                    problem, remedy = "this row is not UTF-8.", "Repair it."
                    context.malformed(problem, remedy, document.name, number, UNDECODABLE)
                else:
                    yield number, record
            done += len(batch)


def _text_columns(schema: Any) -> list[str] | None:
    """Leaves out recordings and lists, which are large, and times, which Python may not hold."""
    from pyarrow import types

    nested = [
        field.name for field in schema if field.name in _NESTED and types.is_nested(field.type)
    ]
    plain = [f.name for f in schema if not (types.is_nested(f.type) or types.is_temporal(f.type))]
    return nested[:1] or plain or None


def _rows_of(batch: Any) -> list[dict[str, Any] | None]:
    """None for a row that is not UTF-8."""
    try:
        return batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [None]
        return [row for index in range(len(batch)) for row in _rows_of(batch.slice(index, 1))]


def _read_fields(
    records: _Records, path: str, context: ReadContext, *, sparse: bool
) -> Iterator[Row]:
    """In a `sparse` table of many languages, a row may lack some without being malformed."""
    records = ((number, _flattened(record)) for number, record in records)
    top = list(itertools.islice(records, columns.SAMPLE_ROWS))
    if not top:
        return
    fields = _FieldChooser(top, path, context)
    keys_vary = sparse and any(record.keys() != top[0][1].keys() for _, record in top)
    if sparse and not keys_vary and not fields.keys(tuple(top[0][1])):
        raise InputError(f"{fields.unnamed(top[0][1])}.", context.how_to_choose, path)
    for number, record in itertools.chain(top, records):
        try:
            values = fields.of(record) if not sparse or fields.keys(tuple(record)) else None
            if values is None or (sparse and None in values.values()):
                if not context.only:
                    context.skip("rows without both languages", path, number)
                    continue
                values = {"text": ""}
            texts = [_text(value, key) for key, value in values.items()]
        except ValueError as error:
            shown = json.dumps(record, ensure_ascii=False, default=repr)
            context.malformed(f"{error}.", context.how_to_choose, path, number, shown)
        else:
            yield number, texts


class _FieldChooser:
    """Records may differ in their keys, so the choice is made once for each set of them."""

    def __init__(self, top: list[tuple[int, Any]], path: str, context: ReadContext) -> None:
        self._path, self._line, self._context = path, top[0][0], context
        sample: dict[str, list[str]] = {}
        for _, record in top:
            for key, value in record.items() if isinstance(record, dict) else ():
                if value is not None:
                    sample.setdefault(key, []).append(str(value))
        self._unfit = columns.without_sentences(sample) if context.expects_sentences else {}
        self._numbered = columns.numbered_columns(context)
        self.keys = lru_cache(maxsize=256)(self._keys)
        self.items = lru_cache(maxsize=256)(self._items)

    def of(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            places = self.items(len(record) if isinstance(record, list) else 0)
            return {f"item {place + 1}": record[place] for place in places}
        if not (keys := self.keys(tuple(record))):
            raise ValueError(self.unnamed(record))
        return {key: record[key] for key in keys}

    def unnamed(self, record: dict[str, Any]) -> str:
        names = quote_names(list(record))
        return f"the keys ({names}) do not name {self._context.wanted}, once each"

    def _keys(self, keys: tuple[str, ...]) -> list[str]:
        context = self._context
        places = columns.choose_columns(keys, self._unfit, context, self._path, self._line)
        if places is None and all(0 <= place < len(keys) for place in self._numbered):
            places = self._numbered
        if places:
            context.took(self._path, [repr(keys[place]) for place in places])
        return [keys[place] for place in places or ()]

    def _items(self, count: int) -> list[int]:
        context, numbered = self._context, self._numbered
        if not (all(0 <= place < count for place in numbered) if numbered else count == 2):
            raise ValueError("expected an object, or a list of source and target")
        if not (numbered or context.only):
            columns.check_direction(self._path, context)
        places = numbered or [int(side.role != "source") for side in context.sides]
        context.took(self._path, [f"item {place + 1}" for place in places])
        return places


def _flattened(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    for key in _NESTED:
        if isinstance(nested := record.get(key), dict):
            names, texts = nested.get("language"), nested.get("translation")
            if isinstance(names, list) and isinstance(texts, list):  # languages that vary by row
                return dict(zip(map(str, names), texts, strict=False))
            return nested
    return record


def _text(value: object, key: str) -> str:
    try:
        if isinstance(value, bytes):  # Old writers of Parquet do not mark their strings.
            return value.decode()
        if isinstance(value, str):
            value.encode()
            return value
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a surrogate pair, which is no character") from None
    raise ValueError(f"{key} is {json.dumps(value, default=repr)[:40]}, not a string")
