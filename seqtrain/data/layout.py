"""The files of a data directory: fairseq's, and those that record its tokenizer and sources."""

import bisect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seqtrain.data.tokenizer import Tokenizer, read_sentencepiece_model, sentencepiece_state
from seqtrain.errors import InputError

SENTENCEPIECE_MODEL = "sentencepiece.model"
CODECS = "codecs.json"
REPORT = "report.txt"
REMOVED = "removed.tsv"
_VERSION = 1


def numbered(split: str, shard: int) -> str:
    """valid, valid1, valid2, ..."""
    return f"{split}{shard or ''}"


def dictionary_name(language: str | None) -> str:
    return f"dict.{language}.txt" if language else "dict.txt"


def side_name(split: str, source: str | None, target: str | None, language: str | None) -> str:
    return f"{split}.{source}-{target}.{language}" if language else split


def origins_name(split: str, source: str | None, target: str | None) -> str:
    return f"origins.{split}.{source}-{target}.json"


def language_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """The pairs that names like `train.en-de.en.idx` show. A language may hold a dash: zh-CN."""
    sides: dict[str, set[str]] = {}
    for name in names:
        parts = name.removesuffix(".idx").split(".")
        if len(parts) == 3:
            sides.setdefault(parts[1], set()).add(parts[2])
    return sorted(
        {
            (pair[:dash], pair[dash + 1 :])
            for pair, languages in sides.items()
            for dash, character in enumerate(pair)
            if character == "-" and languages & {pair[:dash], pair[dash + 1 :]}
        }
    )


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"version": _VERSION, **content}), encoding="ascii")


def read_json(path: Path, key: str, kind: type) -> Any:
    try:
        content = json.loads(path.read_bytes())
        newer = content["version"] > _VERSION
        if not newer and not isinstance(content[key], kind):
            raise ValueError(f"{key} is no {kind.__name__}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot be read ({error}).", "Preprocess the text anew.", path) from None
    if newer:
        raise InputError("a newer seqtrain wrote this file.", "Upgrade seqtrain.", path)
    return content[key]


def save_tokenizers(folder: Path, tokenizers: Mapping[str, Tokenizer], earlier: Path) -> None:
    """A SentencePiece model gets a file that any tool can load; the rest goes into codecs.json.

    The entries that the directory `earlier` has for other languages are kept.
    """
    states = read_json(earlier / CODECS, "languages", dict) if (earlier / CODECS).exists() else {}
    for language, tokenizer in tokenizers.items():
        state = tokenizer.to_state()
        if tokenizer.sentencepiece_model is not None:
            (folder / SENTENCEPIECE_MODEL).write_bytes(tokenizer.sentencepiece_model)
            del state["bpe"], state["model"]
        if state:
            states[language] = state
    if states:
        write_json(folder / CODECS, {"languages": states})


def load_tokenizer(folder: Path, language: str) -> Tokenizer:
    state = {}
    if (folder / SENTENCEPIECE_MODEL).exists():
        model = read_sentencepiece_model(folder / SENTENCEPIECE_MODEL)
        state.update(sentencepiece_state(model))
    if (folder / CODECS).exists():
        state.update(read_json(folder / CODECS, "languages", dict).get(language, {}))
    return Tokenizer.from_state(state)


@dataclass(frozen=True)
class Origins:
    files: Sequence[str]
    runs: Sequence[Sequence[int]]
    """(first pair, file, first line) of each stretch of consecutive lines."""
    count: int

    @classmethod
    def of(cls, files: Sequence[str], file_numbers: np.ndarray, lines: np.ndarray) -> "Origins":
        breaks = (np.diff(file_numbers, prepend=-1) != 0) | (np.diff(lines, prepend=0) != 1)
        firsts = np.flatnonzero(breaks)
        runs = np.stack([firsts, file_numbers[firsts], lines[firsts]], axis=1)
        return cls(files, runs.tolist(), len(lines))

    @classmethod
    def load(cls, path: Path) -> "Origins":
        return cls(**read_json(path, "origins", dict))

    def save(self, path: Path) -> None:
        write_json(path, {"origins": vars(self)})

    def locate(self, index: int) -> str:
        first, file, line = self.runs[bisect.bisect(self.runs, index, key=lambda run: run[0]) - 1]
        return f"{self.files[file]}, line {line + index - first}"
