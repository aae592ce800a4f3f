"""A SentencePiece model as the `tokenizer.json` of the tokenizers library, and back."""

import base64
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

from seqtrain.errors import import_extra
from seqtrain.text.tokenizer import BYTE_OF_PIECE, WORD_START, SentencePiece

_UNKNOWN = "<unk>"


def sentencepiece_from_json(content: Mapping[str, Any], special: Collection[str]) -> SentencePiece:
    """A model that splits text alike, and never gives one of the `special` tokens."""
    messages, model = import_module("sentencepiece.sentencepiece_model_pb2"), content["model"]
    proto = messages.ModelProto()
    kinds, trainer = proto.SentencePiece, proto.trainer_spec
    if isinstance(model["vocab"], list):
        trainer.model_type, scores = trainer.UNIGRAM, dict(model["vocab"])
    else:
        # SentencePiece's BPE joins the pair that makes the piece with the highest score.
        merged = [("".join(m.split(" ") if isinstance(m, str) else m)) for m in model["merges"]]
        characters = [
            piece for piece in model["vocab"] if len(piece) == 1 or piece in BYTE_OF_PIECE
        ]
        pieces = dict.fromkeys([*merged, *characters])
        trainer.model_type, scores = trainer.BPE, {p: -rank for rank, p in enumerate(pieces)}
    trainer.byte_fallback = bool(model.get("byte_fallback"))
    added = {token["content"]: 0.0 for token in content["added_tokens"]}
    proto.pieces.add(piece=_UNKNOWN, type=kinds.UNKNOWN)
    for piece, score in (scores | added).items():
        if piece not in special:
            kind = kinds.USER_DEFINED if piece in added else kinds.NORMAL
            is_byte = trainer.byte_fallback and piece in BYTE_OF_PIECE
            proto.pieces.add(piece=piece, score=score, type=kinds.BYTE if is_byte else kind)
    normalizer = content.get("normalizer") or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if table := step.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(table)
    return SentencePiece(proto.SerializeToString())


def is_bpe(stage: SentencePiece) -> bool:
    trainer = stage.proto().trainer_spec
    return bool(trainer.model_type == trainer.BPE)


def fits_json(stage: SentencePiece) -> bool:
    """Whether its pieces and its table of characters say it all: NLLB's classes keep no more."""
    proto = stage.proto()
    beyond = (proto.SentencePiece.BYTE, proto.SentencePiece.USER_DEFINED)
    return not any(piece.type in beyond for piece in proto.pieces)


def sentencepiece_as_tokenizer(stage: SentencePiece, symbols: Sequence[str]) -> Any:
    """A `tokenizers.Tokenizer` that splits text alike, and numbers pieces as `symbols` does."""
    tokenizers, proto = import_extra("tokenizers", "--format hf"), stage.proto()
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    usable = (proto.SentencePiece.NORMAL, proto.SentencePiece.USER_DEFINED)
    scores = {p.piece: p.score for p in proto.pieces if p.type in usable and p.piece in ids}
    in_bytes = proto.trainer_spec.byte_fallback
    if is_bpe(stage):
        model = tokenizers.models.BPE(
            ids, list(_merges(scores)), unk_token=_UNKNOWN, fuse_unk=True, byte_fallback=in_bytes
        )
    else:
        never = 100 * min(scores.values())  # for a symbol that is no piece
        pieces = [(symbol, scores.get(symbol, never)) for symbol in symbols]
        model = tokenizers.models.Unigram(pieces, ids[_UNKNOWN], in_bytes)
    tokenizer, table = tokenizers.Tokenizer(model), proto.normalizer_spec.precompiled_charsmap
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence(
        [
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Strip(),
            normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
        ]
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(WORD_START)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(WORD_START)])
    return tokenizer


def _merges(scores: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """Each way to join a piece from two others, the pieces with the highest scores first."""
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in range(1, len(piece)):
            if piece[:cut] in scores and piece[cut:] in scores:
                yield piece[:cut], piece[cut:]
