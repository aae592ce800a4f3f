"""Reads the rows of a Parquet table, which may store a text once and give it in every row."""

import math
from collections.abc import Iterator
from typing import Any

from seqtrain.corpus.documents import Document, library_errors
from seqtrain.corpus.formats.records import NESTED_KEYS, Record, flatten
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import import_extra
from seqtrain.io.text import MAX_EXPANSION, UNDECODABLE

_BATCH_ROWS = 512
_BATCH_BYTES = 128 << 20
_VALUE_BYTES = 16
"""What each value counts for, because a run of empty values takes no room in the file."""


def read_parquet(document: Document, context: ReadContext) -> Iterator[Record]:
    path, done, count = document.name, 0, document.text_counter()
    parquet = import_extra("pyarrow.parquet", f"reading the Parquet file {path}")
    with document.seekable() as file, library_errors(path, "a Parquet table"):
        table = parquet.ParquetFile(file)
        names = _text_columns(table.schema_arrow)
        groups = [_chunks(table, index, names) for index in range(table.num_row_groups)]
        chunks = [chunk for group in groups for chunk in group]
        declared = sum(c.total_uncompressed_size + _VALUE_BYTES * c.num_values for c in chunks)
        document.expansion.check("declared", document.fragment, declared)
        # A batch is unpacked before it can be counted, so even the largest possible one must fit.
        room = _BATCH_BYTES + MAX_EXPANSION * document.expansion.stored_bytes
        for index, group in enumerate(groups):
            rows = table.metadata.row_group(index).num_rows
            size, reader = min(_BATCH_ROWS, room // _largest_row(group, rows)), table
            if not size:  # One row may repeat a text in a list, so its repeats stay packed.
                packed = [chunk.path_in_schema for chunk in group if chunk.has_dictionary_page]
                size, reader = 1, parquet.ParquetFile(file, read_dictionary=packed)
            for batch in reader.iter_batches(size, [index], names, use_threads=False):
                count(sum(map(_unpacked_bytes, batch.columns)))
                for number, record in enumerate(_records_of(batch), done + 1):
                    if record is not None:
                        yield number, flatten(record)
                        continue
                    context.reject("this is not UTF-8.", "Repair it.", path, number, UNDECODABLE)
                done += len(batch)


def _text_columns(schema: Any) -> list[str]:
    """Leave out recordings and lists, which are large, and times, which may overflow in Python."""
    from pyarrow import types

    nested = [f.name for f in schema if f.name in NESTED_KEYS and types.is_nested(f.type)]
    plain = [f.name for f in schema if not (types.is_nested(f.type) or types.is_temporal(f.type))]
    return nested[:1] or plain or schema.names


def _chunks(table: Any, index: int, names: list[str]) -> list[Any]:
    """Return what a row group declares about each of the named columns, and their fields."""
    group, starts = table.metadata.row_group(index), tuple(f"{name}." for name in names)
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]


def _largest_row(chunks: list[Any], rows: int) -> int:
    """Return the size of a row whose every value is as large as all that its column stores."""
    sizes = (c.total_uncompressed_size * math.ceil(c.num_values / max(rows, 1)) for c in chunks)
    return max(1, sum(sizes))


def _unpacked_bytes(array: Any) -> int:
    """Count a value of a dictionary each time that it occurs."""
    import pyarrow as pa

    if isinstance(array, pa.DictionaryArray):
        import pyarrow.compute as pc

        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return pc.sum(lengths).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_bytes, array.flatten()))
    if isinstance(array, pa.ExtensionArray):
        return _unpacked_bytes(array.storage)
    return _unpacked_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes


def _records_of(batch: Any) -> list[dict[str, Any] | None]:
    """Convert the rows to dictionaries. A row that is not UTF-8 becomes None."""
    try:
        return batch.to_pylist(maps_as_pydicts="lossy")
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [None]
        return [row for index in range(len(batch)) for row in _records_of(batch.slice(index, 1))]
