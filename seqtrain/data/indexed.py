"""fairseq's `.idx` and `.bin` files, in the mmap format and the legacy one."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seqtrain.data.dataset import FlatSentences, RemappedSentences, Sentences, starts_of
from seqtrain.errors import InputError
from seqtrain.io.text import binary_kind
from seqtrain.text.dictionary import EOS

_MMAP_MAGIC, _MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")  # version, type, sentences
_LEGACY_MAGIC, _LEGACY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s5Q")  # also item size, sizes
_VERSION = 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_REMEDY = "Copy the data directory again, or run `seqtrain preprocess` again."


def index_path(stem: Path) -> Path:
    return stem.with_name(stem.name + ".idx")


def data_path(stem: Path) -> Path:
    return stem.with_name(stem.name + ".bin")


def write_mmap(
    stem: Path, chunks: Iterable[np.ndarray], lengths: np.ndarray, dictionary_size: int
) -> None:
    code = 8 if dictionary_size < 65500 else 9
    dtype = np.dtype(_TYPES[code])
    _write(data_path(stem), b"", (chunk.astype(dtype) for chunk in chunks))
    offsets = starts_of(lengths) * dtype.itemsize
    header = _MMAP_HEADER.pack(_MMAP_MAGIC, _VERSION, code, len(lengths))
    _write(index_path(stem), header, [lengths.astype("<i4"), offsets.astype("<i8")])


def write_legacy(stem: Path, chunks: Iterable[np.ndarray], lengths: np.ndarray) -> None:
    """Write the legacy format, whose ids count from 1, as in Lua."""
    _write(data_path(stem), b"", ((chunk + 1).astype("<i4") for chunk in chunks))
    count = len(lengths)
    header = _LEGACY_HEADER.pack(_LEGACY_MAGIC, _VERSION, 4, 4, count, count)
    arrays = [np.arange(count + 1), np.append(0, np.cumsum(lengths)), lengths]
    _write(index_path(stem), header, (array.astype("<i8") for array in arrays))


def _write(path: Path, header: bytes, arrays: Iterable[np.ndarray]) -> None:
    with open(path, "wb") as file:
        file.write(header)
        file.writelines(array.tobytes() for array in arrays)


def read_indexed(stem: Path, dictionary_size: int) -> Sentences:
    """Memory-map the files, after checking them against each other and the dictionary."""
    try:
        index = index_path(stem).read_bytes()
        legacy = index.startswith(_LEGACY_MAGIC)
        dtype, lengths = (_legacy_index if legacy else _mmap_index)(index, index_path(stem))
        ids = _mapped(data_path(stem), dtype, int(lengths.sum()))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", _REMEDY, error.filename) from None
    sentences = FlatSentences(ids, lengths)
    _check_ids(sentences, data_path(stem), dictionary_size, first_id=int(legacy))
    return RemappedSentences(sentences, np.arange(-1, dictionary_size)) if legacy else sentences


def _mmap_index(index: bytes, path: Path) -> tuple[np.dtype, np.ndarray]:
    if not _MMAP_MAGIC.startswith(index[: len(_MMAP_MAGIC)]):
        kind = binary_kind(index[:4096])
        looks_like = f"; it looks like {kind}" if kind else ""
        raise InputError(f"this is not an mmap or legacy index{looks_like}.", _REMEDY, path)
    version, code, count = _header(index, _MMAP_HEADER, path)
    dtype = _dtype(version, code, path)
    _require_size(path, len(index), _MMAP_HEADER.size + 12 * count)
    lengths = np.frombuffer(index, "<i4", count, _MMAP_HEADER.size).astype(np.int64)
    offsets = np.frombuffer(index, "<i8", count, _MMAP_HEADER.size + 4 * count)
    _require_agreement(lengths, offsets == starts_of(lengths) * dtype.itemsize, path)
    return dtype, lengths


def _legacy_index(index: bytes, path: Path) -> tuple[np.dtype, np.ndarray]:
    version, code, _, count, _ = _header(index, _LEGACY_HEADER, path)
    dtype = _dtype(version, code, path)
    _require_size(path, len(index), _LEGACY_HEADER.size + 8 * (3 * count + 2))
    arrays = np.frombuffer(index, "<i8", offset=_LEGACY_HEADER.size)
    _, offsets, lengths = np.split(arrays, [count + 1, 2 * count + 2])
    _require_agreement(lengths, offsets[1:] == np.cumsum(lengths), path)
    return dtype, lengths


def _header(index: bytes, header: struct.Struct, path: Path) -> tuple[int, ...]:
    if len(index) < header.size:
        raise InputError(f"the index is cut short, at {len(index)} bytes.", _REMEDY, path)
    return header.unpack_from(index)[1:]


def _dtype(version: int, code: int, path: Path) -> np.dtype:
    if version != _VERSION:
        problem = f"the index has version {version}, and only version {_VERSION} can be read."
        raise InputError(problem, _REMEDY, path)
    if code not in _TYPES:
        raise InputError(
            f"the data's type (code {code}) is not a type for token ids.", _REMEDY, path
        )
    return np.dtype(_TYPES[code])


def _require_size(path: Path, size: int, expected: int) -> None:
    if size != expected:
        state = "cut short" if size < expected else "damaged"
        problem = f"the file is {state}: it has {size:,} bytes, and its index implies {expected:,}."
        raise InputError(problem, _REMEDY, path)


def _require_agreement(lengths: np.ndarray, offsets_agree: np.ndarray, path: Path) -> None:
    if len(bad := np.flatnonzero((lengths < 1) | ~offsets_agree)):
        raise InputError(f"the index is damaged near sentence {bad[0] + 1}.", _REMEDY, path)


def _mapped(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    _require_size(path, path.stat().st_size, count * dtype.itemsize)
    return np.asarray(np.memmap(path, dtype, "r")) if count else np.empty(0, dtype)


def _check_ids(sentences: FlatSentences, path: Path, dictionary_size: int, first_id: int) -> None:
    ids = sentences.ids
    if not len(ids):
        return
    for extreme in (int(ids.max()) - first_id, int(ids.min()) - first_id):
        if not 0 <= extreme < dictionary_size:
            raise InputError(
                f"the data holds id {extreme}, but its dictionary has {dictionary_size} entries.",
                "Use the dictionary that the data was made with, or preprocess the text again.",
                path,
            )
    last_ids = ids[sentences.starts + sentences.lengths - 1]
    if len(bad := np.flatnonzero(last_ids != EOS + first_id)):
        problem = f"the data is damaged: sentence {bad[0] + 1} lacks its end marker."
        raise InputError(problem, _REMEDY, path)
