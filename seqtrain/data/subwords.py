"""The subword models that a codec can apply."""

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqtrain.errors import InputError, import_extra
from seqtrain.text.kinds import foreign_kind
from seqtrain.text.lines import read_lines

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
        kind = "its .vocab file" if model.startswith(b"<unk>\t") else foreign_kind(model[:4096])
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
