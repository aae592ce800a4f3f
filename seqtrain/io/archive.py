"""Writes torch.save's files, checks them for damage, and reads them without running code."""

import argparse
import pickle
import re
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch

from seqtrain.errors import InputError, is_out_of_memory
from seqtrain.io import files

_ZIP_MAGIC = b"PK\x03\x04"
_MAGIC_BEFORE_TORCH_1_6 = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_DIRECTORY_BIT = 0x10
_CHUNK_BYTES = 1 << 24
# torch keeps one list of allowed classes for the whole process.
_ALLOW_LIST_LOCK = threading.Lock()


class DamagedCheckpoint(InputError):
    """The file is cut short, altered, or was never a checkpoint."""


class Inert:
    """Stands in for a class that fairseq pickles. It keeps the data and runs none of its code."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _plain_dict(*_factory: Any) -> dict[Any, Any]:
    return {}


def _number(dtype: Inert, content: bytes) -> Any:
    return np.frombuffer(content, dtype.arguments[0]).item()


_INERT_CLASSES = {
    "fairseq.meters": "AverageMeter TimeMeter StopwatchMeter",
    "fairseq.logging.meters": "AverageMeter TimeMeter StopwatchMeter SumMeter",
    "numpy": "ndarray dtype",
    "numpy.core.multiarray": "_reconstruct",
    "numpy._core.multiarray": "_reconstruct",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    # omegaconf's metadata mentions these types.
    "typing": "Any",
    "builtins": "dict list int long float bool str unicode",
}


_SAFE_GLOBALS: list[Any] = [
    *(
        (Inert, f"{module}.{name}")
        for module, names in _INERT_CLASSES.items()
        for name in names.split()
    ),
    (argparse.Namespace, "argparse.Namespace"),
    (_plain_dict, "collections.defaultdict"),
    (_number, "numpy.core.multiarray.scalar"),
    (_number, "numpy._core.multiarray.scalar"),
]


def write_archive(payload: Mapping[str, Any], url: files.Location) -> None:
    with files.write_atomically(url) as file:
        try:
            torch.save(payload, file)
        except RuntimeError as error:
            # After a failed write torch fails again in closing its archive, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_archive(url: str, without: Collection[str] = ()) -> Any:
    """Return the object in the file, with its tensors on the CPU.

    The tensors under the top-level keys in `without` may be skipped, so their values mean nothing.
    """
    if without:
        # zipfile and torch report a failed request to a bucket as damage, so a full read decides.
        with suppress(DamagedCheckpoint):
            payload = files.read_parts(url, partial(_read_part, name=url, without=without))
            if payload is not None:
                return payload
    with files.open_for_reading(url) as file:
        return _read_whole(file, url)


def _read_whole(file: BinaryIO, name: str) -> Any:
    start = file.read(len(_MAGIC_BEFORE_TORCH_1_6))
    if not start:
        raise _damage_error("the file is empty", name)
    if start.startswith(_ZIP_MAGIC):
        with _open_zip(file, name) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(member)
    elif start != _MAGIC_BEFORE_TORCH_1_6:
        problem = "this is no checkpoint, or a damaged one: it does not start like a torch file."
        raise DamagedCheckpoint(problem, path=name)
    return _unpickle(file, name, "cpu")


def _read_part(file: BinaryIO, name: str, without: Collection[str]) -> Any:
    """Unpickle with empty tensors, and fill the wanted ones. Return None if the file is too old.

    torch.load's mmap is no help: it cannot read from a bucket, and the tensors would change, or
    crash the process, when the file is overwritten.
    """
    storages: list[torch.UntypedStorage] = []

    def collect(storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
        storages.append(storage)
        return storage

    if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
        return None
    with _open_zip(file, name) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        metadata = {k: archive.read(m) for k, m in members.items() if not k.startswith("data/")}
        with torch.serialization.skip_data():
            payload = _unpickle(file, name, collect)
        # Recent versions of torch number the storages in the order in which unpickling meets them.
        keys = [f"data/{index}" for index in range(len(storages))]
        is_native = metadata.get("byteorder", b"little") == sys.byteorder.encode()
        if not (is_native and isinstance(payload, dict) and members.keys() == {*metadata, *keys}):
            return None
        wanted = set(_storage_addresses([payload[key] for key in payload if key not in without]))
        for storage, key in zip(storages, keys, strict=True):
            # Under skip_data, torch 2.9 multiplies the size by an element's size once too often.
            if storage.nbytes() not in (members[key].file_size * n for n in (1, 2, 4, 8)):
                return None
            if storage.data_ptr() in wanted:
                _fill(storage, archive, members[key])
    return payload


def _storage_addresses(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield value.untyped_storage().data_ptr()
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _storage_addresses(item)


def _fill(storage: torch.UntypedStorage, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    target = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    target = target[: member.file_size]
    with archive.open(member) as source:
        for start in range(0, len(target), _CHUNK_BYTES):
            chunk = source.read(_CHUNK_BYTES)
            target[start : start + _CHUNK_BYTES] = np.frombuffer(chunk, np.uint8)


@contextmanager
def _open_zip(file: BinaryIO, name: str) -> Iterator[zipfile.ZipFile]:
    """torch writes a CRC-32 for each member and checks none. zipfile checks those that it reads."""
    cause = "it is cut short, or its index is broken"
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would hand out uninitialised memory for a member that is marked as a folder.
            if any(m.external_attr & _DIRECTORY_BIT and not m.is_dir() for m in archive.infolist()):
                raise zipfile.BadZipFile
            cause = "its content does not match its checksums"
            yield archive
    except Exception as error:  # zipfile raises errors of many kinds for a broken header.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise _damage_error(cause, name) from error


def _unpickle(file: BinaryIO, name: str, map_location: str | Callable[..., Any]) -> Any:
    file.seek(0)
    try:
        allowed = torch.serialization.safe_globals(_SAFE_GLOBALS)
        with _ALLOW_LIST_LOCK, allowed, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location=map_location, weights_only=True)
    except Exception as error:  # torch raises errors of many kinds for a broken file.
        if is_out_of_memory(error):
            raise
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and culprit:
            raise InputError(
                f"holds an object, {culprit[1]}, that cannot be read without running code.",
                "If you trust the file, load it where it was written, remove that object and "
                "save it again.",
                name,
            ) from error
        raise _damage_error("torch cannot read it", name) from error


def _damage_error(cause: str, name: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"this checkpoint is damaged: {cause}.", path=name)
