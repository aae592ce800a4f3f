"""torch.save's files: written atomically, checked for damage, and read without running code."""

import argparse
import pickle
import re
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch

from seqtrain.errors import InputError, is_out_of_memory
from seqtrain.io import files

_ZIP_MAGIC = b"PK\x03\x04"
_PRE_ZIP_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # before torch 1.6
_DIRECTORY_BIT = 0x10
_CHUNK_BYTES = 1 << 24
# torch keeps one list of allowed classes for the whole process.
_ALLOW_LIST_LOCK = threading.Lock()


class DamagedCheckpoint(InputError):
    """The file is cut short, altered, or was never a checkpoint."""


class Inert:
    """Stands in for a class that fairseq pickles: keeps the data, has none of the behaviour."""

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
    # The types that omegaconf's metadata mentions.
    "typing": "Any",
    "builtins": "dict list int long float bool str unicode",
}


def _stand_ins() -> list[Any]:
    inert: list[Any] = [
        (Inert, f"{module}.{name}")
        for module, names in _INERT_CLASSES.items()
        for name in names.split()
    ]
    return [
        *inert,
        (argparse.Namespace, "argparse.Namespace"),
        (_plain_dict, "collections.defaultdict"),
        (_number, "numpy.core.multiarray.scalar"),
        (_number, "numpy._core.multiarray.scalar"),
    ]


def read_archive(url: str, without: Collection[str] = ()) -> Any:
    """The object in the file, with its tensors on the CPU.

    The tensors under the keys in `without` need not be read, so their values mean nothing.
    """
    if without:
        payload = files.read_parts(url, partial(_read_part, name=url, without=without))
        if payload is not None:
            return payload
    with files.open_for_reading(url) as file:
        return _read_whole(file, url)


def _read_whole(file: BinaryIO, name: str) -> Any:
    start = file.read(len(_PRE_ZIP_MAGIC))
    if not start:
        raise DamagedCheckpoint("this checkpoint is damaged: the file is empty.", path=name)
    if start.startswith(_ZIP_MAGIC):
        _verify_checksums(file, name)
    elif start != _PRE_ZIP_MAGIC:
        problem = "this is no checkpoint, or a damaged one: it does not start like a torch file."
        raise DamagedCheckpoint(problem, path=name)
    return _unpickle(file, name, "cpu")


def _read_part(file: BinaryIO, name: str, without: Collection[str]) -> Any:
    """None for a file that is old, unusual or damaged: reading the whole then has the last word."""
    storages: list[torch.UntypedStorage] = []

    def note(storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
        storages.append(storage)
        return storage

    try:
        with zipfile.ZipFile(file) as archive:
            members = {m.filename.partition("/")[2]: m for m in archive.infolist()}
            # zipfile checks the CRC-32 of what it reads.
            plain = {k: archive.read(m) for k, m in members.items() if not k.startswith("data/")}
            if plain.get("byteorder", b"little").decode() != sys.byteorder:
                return None
            with torch.serialization.skip_data():  # The storages' memory stays untouched.
                payload = _unpickle(file, name, note)
            wanted = set(_storages_in([payload[key] for key in payload if key not in without]))
            # torch numbers the members in the order in which unpickling meets them.
            stored = [members[f"data/{n}"] for n in range(len(members) - len(plain))]
            for storage, member in zip(storages, stored, strict=True):
                # torch 2.9 multiplies the size by that of an element once too often.
                if storage.nbytes() not in (member.file_size * n for n in (1, 2, 4, 8)):
                    return None
                if storage.data_ptr() in wanted:
                    _fill(storage, archive, member)
    except Exception:
        return None
    return payload


def _storages_in(value: Any) -> Iterator[int]:
    """Their addresses."""
    if isinstance(value, torch.Tensor):
        yield value.untyped_storage().data_ptr()
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _storages_in(item)


def _fill(storage: torch.UntypedStorage, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    target = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    target = target[: member.file_size]
    with archive.open(member) as source:
        for start in range(0, len(target), _CHUNK_BYTES):
            chunk = source.read(_CHUNK_BYTES)
            target[start : start + _CHUNK_BYTES] = np.frombuffer(chunk, np.uint8)


def write_archive(payload: Mapping[str, Any], url: files.Location) -> None:
    with files.write_atomically(url) as file:
        try:
            torch.save(payload, file)
        except RuntimeError as error:
            # After a failed write torch fails again in closing its archive, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _verify_checksums(file: BinaryIO, name: str) -> None:
    """torch writes a CRC-32 for every member of the archive, but reads none of them."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would hand out uninitialised memory for a member that is marked as a folder.
            intact = archive.testzip() is None and not any(
                member.external_attr & _DIRECTORY_BIT and not member.is_dir()
                for member in archive.infolist()
            )
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises errors of many kinds for a broken header.
        problem = "this checkpoint is damaged: it is cut short, or its index is broken."
        raise DamagedCheckpoint(problem, path=name) from error
    if not intact:
        problem = "this checkpoint is damaged: its content does not match its checksums."
        raise DamagedCheckpoint(problem, path=name)


def _unpickle(file: BinaryIO, name: str, place: str | Callable[..., Any]) -> Any:
    file.seek(0)
    try:
        with (
            _ALLOW_LIST_LOCK,
            torch.serialization.safe_globals(_stand_ins()),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return torch.load(file, map_location=place, weights_only=True)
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
        problem = "this checkpoint is damaged: torch cannot read it."
        raise DamagedCheckpoint(problem, path=name) from error
