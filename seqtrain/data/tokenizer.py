"""Between raw text and the tokens of a dictionary."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from seqtrain.config.data import TokenizerOptions
from seqtrain.errors import InputError, import_extra
from seqtrain.io.text import binary_kind, read_lines

_WORD_KEYS = ("tokenizer", "language", "dash_splits", "escape")
_SUBWORD_KEYS = ("bpe", "model", "codes", "separator")


class Tokenizer:
    """One language's word tokeniser and subword model, both optional. White space always splits."""

    def __init__(self, state: Mapping[str, str] | None = None) -> None:
        self._state = dict(state or {})
        self._tokenizer, self._bpe = self._state.get("tokenizer"), self._state.get("bpe")

    @classmethod
    def from_state(cls, state: Mapping[str, str]) -> "Tokenizer":
        tokenizer = cls(state)
        known_subwords = tokenizer._bpe in (None, "sentencepiece", "subword_nmt")
        if not known_subwords or tokenizer._tokenizer not in (None, "moses"):
            raise InputError(
                f"the stored tokeniser ({tokenizer.describe()}) is unknown to this version.",
                "Upgrade seqtrain.",
            )
        return tokenizer

    @classmethod
    def from_options(
        cls, options: TokenizerOptions, language: str, fallback: "Tokenizer"
    ) -> "Tokenizer":
        """What the flags ask for; `fallback` supplies the steps that they do not mention."""
        words, pieces = _word_state(options, language), _subword_state(options, fallback)
        words = fallback._part(_WORD_KEYS) if words is None else words
        return cls({**words, **pieces})

    def to_state(self) -> dict[str, str]:
        return dict(self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._state == other._state

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._state,)

    @property
    def joins_subwords(self) -> bool:
        return self._bpe is not None

    @property
    def detokenizes(self) -> bool:
        return self._tokenizer is not None

    @cached_property
    def sentencepiece_model(self) -> bytes | None:
        return base64.b64decode(self._state["model"]) if self._bpe == "sentencepiece" else None

    def has_subwords_of(self, other: "Tokenizer") -> bool:
        return self._part(_SUBWORD_KEYS) == other._part(_SUBWORD_KEYS)

    def describe(self) -> str:
        return " + ".join(filter(None, [self._tokenizer, self._bpe])) or "white space"

    def encode(self, line: str) -> list[str]:
        if self._tokenizer:
            line = self._moses_tokenizer.tokenize(
                line,
                aggressive_dash_splits=self._state["dash_splits"] == "yes",
                escape=self._state["escape"] == "yes",
                return_str=True,
            )
        if self._bpe == "sentencepiece":
            line = " ".join(self._subword_model.encode(line, out_type=str))
        elif self._bpe:
            line = self._subword_model.process_line(line)
        return line.split()

    def encode_all(self, lines: list[str]) -> list[list[str]]:
        return list(map(self.encode if self._state else str.split, lines))

    def decode(self, tokens: Sequence[str]) -> str:
        text = " ".join(tokens)
        if self._bpe == "sentencepiece":
            text = join_pieces(tokens)
        elif self._bpe:
            text = post_process(text, self._state["separator"] + " ")
        return self._moses_detokenizer.detokenize(text.split()) if self._tokenizer else text

    def _part(self, keys: Sequence[str]) -> dict[str, str]:
        return {key: self._state[key] for key in keys if key in self._state}

    @cached_property
    def _subword_model(self) -> Any:
        if self.sentencepiece_model is not None:
            return sentencepiece_processor(self.sentencepiece_model)
        return bpe_applier(self._state["codes"], self._state["separator"])

    @cached_property
    def _moses_tokenizer(self) -> Any:
        moses = import_extra("sacremoses", "Moses tokenisation")
        return moses.MosesTokenizer(self._state["language"])

    @cached_property
    def _moses_detokenizer(self) -> Any:
        moses = import_extra("sacremoses", "Moses detokenisation")
        return moses.MosesDetokenizer(self._state["language"])


def _word_state(options: TokenizerOptions, language: str) -> dict[str, str] | None:
    if options.tokenizer != "moses":
        return None if options.tokenizer is None else {}
    return {
        "tokenizer": "moses",
        "language": language,
        "dash_splits": "no" if options.moses_no_dash_splits else "yes",
        "escape": "no" if options.moses_no_escape else "yes",
    }


def _subword_state(options: TokenizerOptions, fallback: Tokenizer) -> dict[str, str]:
    if options.sentencepiece_model:
        model = read_sentencepiece_model(options.sentencepiece_model)
        return sentencepiece_state(model)
    if options.bpe_codes:
        codes = read_bpe_codes(options.bpe_codes)
        return {"bpe": "subword_nmt", "codes": codes, "separator": options.bpe_separator}
    inherited = fallback._part(_SUBWORD_KEYS)
    if options.bpe not in (None, inherited.get("bpe")):
        flag = "--sentencepiece-model" if options.bpe == "sentencepiece" else "--bpe-codes"
        raise InputError(f"--bpe {options.bpe} needs its model.", f"Name the file with {flag}.")
    return inherited


def post_process(text: str, symbol: str | None) -> str:
    """Joins subwords as --remove-bpe does: `symbol` names a scheme, or is the mark to delete."""
    word_gaps = {"sentencepiece": "\u2581", "wordpiece": "_", "letter": "|", "_EOW": "_EOW"}
    if symbol is None or symbol == "none":
        return text
    if symbol in word_gaps:
        return text.replace(" ", "").replace(word_gaps[symbol], " ").strip()
    mark = "@@ " if symbol == "subword_nmt" else symbol.rstrip(" ") + " "
    return (text + " ").replace(mark, "").rstrip()


WORD_START = "\u2581"
_BYTE_PIECES = re.compile(r"(?:<0x[0-9A-F]{2}>)+")


def sentencepiece_processor(model: bytes) -> Any:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    return processor


def sentencepiece_state(model: bytes) -> dict[str, str]:
    return {"bpe": "sentencepiece", "model": base64.b64encode(model).decode()}


def read_sentencepiece_model(path: str | Path) -> bytes:
    try:
        model = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", "Check the path.", path) from None
    try:
        sentencepiece_processor(model)
    except (RuntimeError, OSError, ValueError):
        kind = "its .vocab file" if model.startswith(b"<unk>\t") else binary_kind(model[:4096])
        looks_like = f"; it looks like {kind}" if kind else ""
        raise InputError(
            f"this is not a whole SentencePiece model{looks_like}.",
            "Give the .model file, or learn one with `seqtrain preprocess --spm-vocab-size N`.",
            path,
        ) from None
    return model


def join_pieces(pieces: Sequence[str]) -> str:
    text = _BYTE_PIECES.sub(_from_byte_pieces, "".join(pieces))
    return text.replace(WORD_START, " ").strip()


def _from_byte_pieces(match: re.Match[str]) -> str:
    text = bytes.fromhex(match[0].replace("<0x", "").replace(">", "")).decode(errors="replace")
    return text.replace("\n", " ").replace("\r", " ")  # a translation stays one line


def read_bpe_codes(path: str) -> str:
    """The merges, checked here because subword-nmt exits the process on a bad line."""
    merges = []
    for number, line in enumerate(read_lines(path), 1):
        fields = [field for field in line.split(" ") if field]
        if number == 1 and re.fullmatch(r"#version: 0\.[12]\s*", line):
            merges.append(line.strip())
        elif len(fields) == 2 and fields[0] != "#version:":
            merges.append(" ".join(fields))
        elif fields:
            raise InputError(
                f"expected two symbols to merge, found {line[:60]!r}.",
                "Give the codes that `subword-nmt learn-bpe` wrote.",
                path,
                number,
            )
    if all(merge.startswith("#version:") for merge in merges):
        raise InputError("there are no merges in this file.", "Learn the codes again.", path)
    return "\n".join(merges) + "\n"


def bpe_applier(codes: str, separator: str) -> Any:
    apply_bpe = import_extra("subword_nmt.apply_bpe", "--bpe subword_nmt")
    return apply_bpe.BPE(io.StringIO(codes), separator=separator)
