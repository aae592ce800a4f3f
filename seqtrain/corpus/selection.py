"""Takes the chosen columns from what a reader gives, and yields a text for each side."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from seqtrain.corpus.columns import ColumnChooser, filled_width
from seqtrain.corpus.formats.markup import Unit
from seqtrain.corpus.formats.records import Record
from seqtrain.corpus.formats.wmt import TestSet
from seqtrain.corpus.formats.xlsx import ErrorCell, NonTextCell
from seqtrain.corpus.rows import ReadContext, Row, quote_names
from seqtrain.errors import InputError

_SAMPLE_ROWS = 1000
"""How many rows are inspected to see what each column holds."""
_WITH_CODES = "units with inline codes, read without them"


def from_table(
    rows: Iterator[Row], chooser: ColumnChooser, *, ragged: bool = False
) -> Iterator[Row]:
    """In a `ragged` table, such as a sheet, a missing or extra cell does not shift the others."""
    context, path = chooser.context, chooser.path
    rows = _filled_rows(rows, context, path)
    if not (top := list(itertools.islice(rows, _SAMPLE_ROWS))):
        return
    if (header_index := chooser.find_header(top)) is None:
        first, header = _typical_row(top, context, ragged), None
    else:
        for line, _ in top[: header_index + 1]:
            context.skip("header rows", path, line)
        first, header, top = top[header_index], top[header_index][1], top[header_index + 1 :]
    body = [fields for _, fields in top if fields != header]
    if top and not body:
        problem = f"every row is the same, and looks like a header ({quote_names(first[1])})."
        remedy = f"{context.how_to_choose} Add --header False if the row is a pair."
        raise InputError(problem, remedy, path, first[0])
    chosen = chooser.choose_in_table(first, header is not None, body)
    needed = max(chosen) + 1
    width = max(needed, len(first[1]) if context.options.columns else filled_width(first[1]))
    for line, fields in itertools.chain(top, rows):
        if fields == header:  # The header repeats where tables were joined end to end.
            context.skip("header rows", path, line)
        elif ragged:
            yield line, [fields[i] if i < len(fields) else "" for i in chosen]
        elif len(fields) == width or (len(fields) >= needed and filled_width(fields) <= width):
            yield line, [fields[i] for i in chosen]
        else:
            problem = f"expected {width} fields, found {len(fields)}."
            remedy = "Add what is missing, or put a field that holds the delimiter in quotes."
            context.reject(problem, remedy, path, line, "\t".join(fields))


def _filled_rows(rows: Iterator[Row], context: ReadContext, path: str) -> Iterator[Row]:
    may_be_damaged = context.skips_malformed
    for row in rows:
        if not any(map(str.strip, row[1])):
            context.skip("empty rows", path, row[0])
        elif not (may_be_damaged and context.reject_if_damaged(row[1], path, row[0])):
            yield row


def _typical_row(rows: list[Row], context: ReadContext, ragged: bool) -> Row:
    """Return the row that shows how many columns a table without a header has."""
    if ragged:
        return max(rows, key=lambda row: filled_width(row[1]))
    if not context.skips_malformed:
        return rows[0]
    widths = Counter(len(fields) for _, fields in rows)
    return max(rows, key=lambda row: (len(row[1]) > 1, widths[len(row[1])]))


def from_sheet(rows: Iterator[Row], chooser: ColumnChooser) -> Iterator[Row]:
    context, path = chooser.context, chooser.path
    for line, texts in from_table(rows, chooser, ragged=True):
        cells = {type(text): text for text in texts}
        if ErrorCell in cells:
            problem = f"a cell holds the error {cells[ErrorCell][:60]!r}."
            remedy = "Correct it in a spreadsheet program."
            context.reject(problem, remedy, path, line, "\t".join(texts))
            continue
        if NonTextCell in cells:
            context.note("rows with a number or a date, read without its format", path, line)
        yield line, texts


def from_records(
    records: Iterator[Record], chooser: ColumnChooser, *, sparse: bool = False
) -> Iterator[Row]:
    """In a `sparse` table, such as Parquet, a row may lack a language without being malformed."""
    context, path = chooser.context, chooser.path
    if not (top := list(itertools.islice(records, _SAMPLE_ROWS))):
        return
    sample: dict[str, list[str]] = {}
    for _, record in top:
        for key, value in record.items() if isinstance(record, dict) else ():
            if value is not None:
                sample.setdefault(key, []).append(str(value))
    chooser.inspect(sample)
    # Records may differ in their keys, so the choice is made once for each set of keys.
    choose_keys = lru_cache(256)(lambda keys: chooser.choose_keys(keys, top[0][0]))
    choose_items = lru_cache(256)(chooser.choose_items)

    def missing_keys(record: dict[str, Any]) -> str:
        return f"the keys ({quote_names(list(record))}) do not name {context.side_names}, once each"

    def texts_of(record: Any) -> list[str] | None:
        if not isinstance(record, dict):
            if not (items := choose_items(len(record) if isinstance(record, list) else 0)):
                raise ValueError("expected an object, or a list of source and target")
            return [_as_text(record[index], f"item {index + 1}") for index in items]
        keys = choose_keys(tuple(record))
        if sparse and (not keys or any(record[key] is None for key in keys)):
            return [""] if context.only else None
        if not keys:
            raise ValueError(missing_keys(record))
        return [_as_text(record[key], key) for key in keys]

    first = top[0][1]
    if sparse and all(r.keys() == first.keys() for _, r in top) and not choose_keys(tuple(first)):
        raise chooser.error(f"{missing_keys(first)}.")
    for line, record in itertools.chain(top, records):
        try:
            texts = texts_of(record)
        except ValueError as error:
            shown = json.dumps(record, ensure_ascii=False, default=repr)
            context.reject(f"{error}.", context.how_to_choose, path, line, shown)
            continue
        if texts:
            yield line, texts
        else:
            context.skip("rows without both languages", path, line)


def _as_text(value: object, key: str) -> str:
    if isinstance(value, bytes):  # Some writers of Parquet store strings as bytes.
        return value.decode()
    if not isinstance(value, str):
        raise ValueError(f"{key} is {json.dumps(value, default=repr)[:40]}, not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a surrogate pair, which is no character") from None
    return value


def from_tmx(units: Iterator[Unit], chooser: ColumnChooser) -> Iterator[Row]:
    context, path = chooser.context, chooser.path
    choose = lru_cache(256)(chooser.choose_variants)
    seen: set[str] = set()
    has_pairs = False
    for line, languages, texts, has_codes in units:
        if chosen := choose(languages):
            has_pairs = True
            if has_codes:
                context.note(_WITH_CODES, path, line)
            yield line, [texts[index] for index in chosen]
            continue
        seen.update(languages)
        if chosen is None:
            problem = f"several variants of this unit fit a language: {quote_names(languages)}."
            context.reject(problem, context.how_to_choose, path, line, "\t".join(texts))
        elif context.only:
            yield line, [""]
        else:
            context.skip("units without both languages", path, line)
    if seen and not has_pairs:
        raise _no_units(f"the languages here are {quote_names(sorted(seen))}", chooser)


def from_xliff(units: Iterator[Unit], chooser: ColumnChooser) -> Iterator[Row]:
    context, path = chooser.context, chooser.path
    choices: dict[tuple[str, ...], list[int]] = {}
    for line, languages, texts, has_codes in units:
        if languages not in choices:
            choices[languages] = chooser.choose_source_or_target(languages)
        if not (chosen := choices[languages]):
            context.skip("units in other languages", path, line)
        elif len(texts) < 2 and context.with_target and not context.only:
            context.skip("units without a translation", path, line)
        else:
            if has_codes:
                context.note(_WITH_CODES, path, line)
            yield line, [texts[index] if index < len(texts) else "" for index in chosen]
    if choices and not any(choices.values()):
        directions = quote_names([f"{source} to {target or '?'}" for source, target in choices])
        raise _no_units(f"the file translates {directions}", chooser)


def _no_units(contents: str, chooser: ColumnChooser) -> InputError:
    context = chooser.context
    remedy = f"Check the languages. {context.how_to_choose}"
    return InputError(f"no unit has {context.side_names}; {contents}.", remedy, chooser.path)


def from_test_set(test_set: TestSet, chooser: ColumnChooser) -> Iterator[Row]:
    """If the test set has several references, take the first that is complete."""
    context, path = chooser.context, chooser.path
    versions, places = [], []
    for side in context.sides[: 1 + context.with_target]:
        first, *others = chooser.versions_for(side, test_set)
        names = quote_names([version.name for version in others])
        places.append(f"{first} (FILE#NAME would choose {names})" if others else str(first))
        versions.append(first)
    context.log_choice(path, places)
    for key in test_set.ids:
        segments = [version.segments.get(key) for version in versions]
        line = next((segment[0] for segment in segments if segment), 1)
        if all(segments) or context.only:
            yield line, [segment[1] if segment else "" for segment in segments]
        else:
            context.skip("segments without both languages", path, line)
