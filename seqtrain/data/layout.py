"""The files of a data directory: fairseq's, and ours for the tokenizers and the text's origins."""

import bisect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seqtrain.errors import InputError
from seqtrain.io.nested import parse_json
from seqtrain.text.coverage import Coverage
from seqtrain.text.tokenizer import SENTENCEPIECE_MODEL, SentencePiece, Tokenizer

_TOKENIZERS = "codecs.json"
TEST_SUBSET = "test"
"""A run scores its result on this subset, if the directory has it."""
REPORT = "report.txt"
REMOVED = "removed.tsv"
_TOKENIZERS_VERSION = 2
"""The version of codecs.json, which is the highest of any file here. The others have version 1."""


def numbered(split: str, shard: int) -> str:
    """Return valid, valid1, valid2 and so on."""
    return f"{split}{shard or ''}"


def dictionary_name(language: str | None) -> str:
    return f"dict.{language}.txt" if language else "dict.txt"


def side_name(split: str, source: str | None, target: str | None, language: str | None) -> str:
    return f"{split}.{source}-{target}.{language}" if language else split


def origins_name(split: str, source: str | None, target: str | None) -> str:
    return f"origins.{split}.{source}-{target}.json"


def corpora_name(split: str, source: str | None, target: str | None) -> str:
    return f"corpora.{split}.{source}-{target}.json"


def coverage_name(split: str, source: str | None, target: str | None, language: str | None) -> str:
    return f"coverage.{side_name(split, source, target, language)}.json"


def language_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """Find the pairs in names like `train.en-de.en.idx`. A language may have a dash: zh-CN."""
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


def save_tokenizers(folder: Path, tokenizers: Mapping[str, Tokenizer], earlier: Path) -> None:
    """Save a SentencePiece model as its standard file, and other tokenizers in codecs.json.

    The entries that the directory `earlier` has for other languages are kept.
    """
    states = _tokenizer_states(earlier)
    models = {tokenizer.sentencepiece_model for tokenizer in tokenizers.values()}
    per_language = len(models) > 1 or any(earlier.glob(f"*.{SENTENCEPIECE_MODEL}"))
    for language, tokenizer in tokenizers.items():
        if isinstance(tokenizer.subwords, SentencePiece):
            tokenizer.subwords.save(folder, f"{language}." if per_language else "")
            tokenizer = Tokenizer(tokenizer.words)
        if state := tokenizer.to_state():
            states[language] = state
    if states or per_language:
        write_json(folder / _TOKENIZERS, {"languages": states}, _TOKENIZERS_VERSION)


def sentencepiece_path(folder: Path, language: str) -> Path:
    """Return the path of the language's model if it has one, and else that of the joint model."""
    per_language = folder / f"{language}.{SENTENCEPIECE_MODEL}"
    return per_language if per_language.exists() else folder / SENTENCEPIECE_MODEL


def load_tokenizer(folder: Path, language: str) -> Tokenizer:
    path = sentencepiece_path(folder, language)
    state = SentencePiece.load(path).to_state() if path.exists() else {}
    try:
        return Tokenizer.from_state({**state, **_tokenizer_states(folder).get(language, {})})
    except KeyError as error:
        problem = f"the tokenizer of {language} lacks its {error}."
        raise InputError(problem, "Preprocess the text again.", folder / _TOKENIZERS) from None


def _tokenizer_states(folder: Path) -> dict[str, dict[str, str]]:
    path = folder / _TOKENIZERS
    return read_json(path, "languages", dict) if path.exists() else {}


@dataclass(frozen=True)
class Origins:
    """The file and line that each pair of a subset came from."""

    files: Sequence[str]
    runs: Sequence[Sequence[int]]
    """Each stretch of consecutive lines, as (first pair, file, first line)."""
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


def save_coverage(path: Path, coverage: Coverage) -> None:
    write_json(path, {"coverage": vars(coverage)})


def load_coverage(path: Path) -> Coverage:
    return Coverage(**read_json(path, "coverage", dict))


def write_json(path: Path, content: Mapping[str, Any], version: int = 1) -> None:
    path.write_text(json.dumps({"version": version, **content}), encoding="ascii")


def read_json(path: Path, key: str, kind: type) -> Any:
    try:
        content = parse_json(path.read_bytes())
        newer = content["version"] > _TOKENIZERS_VERSION
        if not newer and not isinstance(content[key], kind):
            raise ValueError(f"{key} is not a {kind.__name__}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot be read ({error}).", "Preprocess the text again.", path) from None
    if newer:
        raise InputError("a newer seqtrain wrote this file.", "Upgrade seqtrain.", path)
    return content[key]
