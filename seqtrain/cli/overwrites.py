"""Refuses a command whose output would replace one of its inputs, or a file of a run or a model."""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import combinations
from typing import NamedTuple

from seqtrain.checkpoint.names import METRICS, RUN_FILES, is_model
from seqtrain.config.checkpoint import LAST
from seqtrain.config.declarations import declarations
from seqtrain.config.options import Options
from seqtrain.errors import InputError
from seqtrain.io import files
from seqtrain.urls import split_list

_REMEDY = "Choose another name."
# The files that are read from a data directory or from a published model's folder.
_READ_FROM_FOLDERS = """
    dict.*txt *.bin *.idx *.model *.spm *.safetensors codecs.json references.*.json config.json
    generation_config.json tokenizer*.json vocab.json merges.txt
    train.*-*.* valid*.*-*.* test*.*-*.*
"""
_REPORT_SUFFIXES = ("json", "jsonl", "xml", "md", "html", "log", "txt")


class _Path(NamedTuple):
    flag: str
    url: str


def refuse_overwrites(*settings: Options) -> None:
    """An option declares that it is an output. Every other path counts as an input."""
    outputs = [path for each in settings for path in _paths(each, outputs=True)]
    inputs = [path for each in settings for path in _paths(each, outputs=False)]
    for first, second in combinations(outputs, 2):
        if files.same_place(first.url, second.url):
            raise InputError(f"{first.flag} and {second.flag} name one file.", _REMEDY, first.url)
    for output in outputs:
        for source in inputs:
            if _replaces(output, source):
                raise InputError(f"{output.flag} would replace {source.flag}.", _REMEDY, output.url)
        if _is_a_runs_file(output, inputs):
            raise InputError(f"{output.flag} would replace a file of a run.", _REMEDY, output.url)


def _paths(settings: Options, *, outputs: bool) -> Iterator[_Path]:
    for option in declarations(type(settings)):
        value = getattr(settings, option.name)
        if not (option.spec.path and value and option.spec.output == outputs):
            continue
        for word in value if option.is_list else [value]:
            # An input may be a list, as in A:B or A,B, or name the members of an archive.
            parts = [] if outputs else _items(word.partition("#")[0])
            for url in dict.fromkeys(filter(None, [word, *parts])):
                if url != "-" and not files.is_stream(url):
                    yield _Path(option.flag, url)


def _items(word: str) -> list[str]:
    """Split a list, and drop the labels of files that are given as en=FILE."""
    items = [item for part in split_list(word, ",") for item in split_list(part, ":")]
    return [*items, *(re.sub(r"^[\w-]+=", "", item) for item in items)]


def _replaces(output: _Path, source: _Path) -> bool:
    """Whether the output is the input, a folder around it, or a file that the input stands for."""
    if source.flag == "--save-dir":
        return False  # Its files are the run's, which the next rule covers.
    folder, name = posixpath.split(output.url)
    source_folder, stem = posixpath.split(source.url)
    if any(files.same_place(output.url, url) for url in (source.url, source_folder or ".")):
        return True
    if files.same_place(folder or ".", source.url):
        is_read = is_model(name) or any(fnmatch(name, each) for each in _READ_FROM_FOLDERS.split())
        is_curve = name == METRICS and source.flag != "--path"
        return (is_read or is_curve) and files.exists(output.url)
    is_beside = files.same_place(folder or ".", source_folder or ".")
    is_text = name.startswith(f"{stem}.") and name.rpartition(".")[2] not in _REPORT_SUFFIXES
    return is_beside and is_text and files.exists(output.url) and not files.exists(source.url)


def _is_a_runs_file(output: _Path, inputs: list[_Path]) -> bool:
    folder, name = posixpath.split(output.url)
    if not (is_model(name) or name in RUN_FILES):
        return False
    save_dirs = [path.url for path in inputs if path.flag == "--save-dir"]
    is_own_run = any(files.same_place(url, folder or ".") for url in save_dirs)
    if (output.flag, name) == ("--metrics-file", METRICS) and (is_own_run or not save_dirs):
        return False  # This is the run's own record, or one that `validate` only adds to.
    if is_own_run:
        return True
    names = files.list_names(folder or ".")
    has_run = LAST in names or (METRICS in names and any(map(is_model, names)))
    return has_run and (name in names or is_model(name))
