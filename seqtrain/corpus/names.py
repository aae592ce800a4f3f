"""What the name of a file says about it. The query of a web address is no part of that name."""

import os
import re
from pathlib import PurePath
from urllib.parse import unquote

from seqtrain.config.preprocess import CorpusFormat
from seqtrain.io import files
from seqtrain.io.remote import protocol_of
from seqtrain.io.text import COMPRESSION_SUFFIXES

SUFFIXES: dict[str, CorpusFormat] = {
    ".tsv": "tsv",
    ".csv": "csv",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".tmx": "tmx",
    **dict.fromkeys((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), "xliff"),
}
TEXT_TABLES = ("tsv", "csv", "jsonl")
CORPUS_SUFFIXES = (*SUFFIXES, ".zip")

_FLORES_NAME = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})\.")


def exists(path: str) -> bool:
    return files.exists(path) if files.is_remote(path) else os.path.exists(files.local_path(path))


def is_web(path: str) -> bool:
    return protocol_of(path) in ("http", "https")


def split_query(path: str) -> tuple[str, str]:
    """Split a web address before its query or fragment. Elsewhere, ? and # are part of a name."""
    mark = re.search("[?#]", path) if is_web(path) else None
    return (path[: mark.start()], path[mark.start() :]) if mark else (path, "")


def extended(prefix: str, ending: str) -> str:
    """Append to the name of the file, which in a web address comes before the query."""
    path, query = split_query(prefix)
    return path + ending + query.partition("#")[0]


def without_compression(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSION_SUFFIXES else path


def file_name(path: str) -> str:
    """Return `a.tsv` for `folder/a.tsv.gz`, and for `https://host/a.tsv?download=true`."""
    name = unquote(split_query(path)[0]) if is_web(path) else path
    return PurePath(without_compression(name)).name


def suffix_of(path: str) -> str:
    """Return the suffix of the content. Only in `get.php?f=a.csv` does a query supply it."""
    names = file_name(path), without_compression(path)
    own, last = (PurePath(name).suffix.lower() for name in names)
    return last if last in CORPUS_SUFFIXES and own in ("", ".php", ".cgi", ".aspx") else own


def language_in_name(path: str) -> str | None:
    """Return `zh` for test.zh, test.zh.txt and test.zh.gz, and `zho_Hans` for zho_Hans.dev."""
    name = file_name(path)
    if flores := _FLORES_NAME.match(name):
        return flores[1]
    suffixes = [s for s in PurePath(name).suffixes if s not in (".txt", ".ref", ".sgm", ".xml")]
    # A suffix such as .zh-en names a pair, and not the language of this file.
    return suffixes[-1][1:] if suffixes and "-" not in suffixes[-1] else None
