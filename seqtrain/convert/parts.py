"""What the exports to CTranslate2 and to transformers both need of a model."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqtrain.data.dictionary import Dictionary
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.model.transformer import Stack

logger = logging.getLogger(__name__)

NEVER = -1e4
"""The bias of a token that must not be produced. It is finite in fp16."""


def inexpressible(runtime: str, setting: str, remedy: str = "") -> InputError:
    return InputError(
        f"{runtime} cannot express this model's {setting}.",
        remedy or "`seqtrain translate` and seqtrain.load() run any model.",
    )


def position_table(stack: Stack, limit: int) -> Tensor:
    """[limit, D]: what is added at positions 0, 1, ..., whether learned, sinusoid or nothing."""
    if stack.embed_positions is None:
        return torch.zeros(limit, stack.embed_tokens.weight.shape[1])
    return stack.embed_positions(torch.arange(limit))


def distinct_symbols(dictionary: Dictionary) -> list[str]:
    """By id. One that a later entry overwrote gets a space, so that no token finds it."""
    return [
        symbol if dictionary.index(symbol) == index else f"{symbol} {index}"
        for index, symbol in enumerate(dictionary.symbols)
    ]


def write_text_tools(vocabulary: Vocabulary, folder: Path) -> None:
    """Put the subword model beside the weights, and say which steps are left to the user."""
    tokenizer = vocabulary.source_tokenizer
    if tokenizer.sentencepiece_model is not None:
        (folder / "sentencepiece.model").write_bytes(tokenizer.sentencepiece_model)
    elif tokenizer.joins_subwords:
        (folder / "bpe.codes").write_bytes(tokenizer.to_state()["codes"].encode())
        logger.warning("the export takes and gives subwords: apply bpe.codes with subword-nmt")
    if tokenizer.detokenizes:
        logger.warning("the export holds no Moses tokeniser: tokenise and detokenise around it")


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
