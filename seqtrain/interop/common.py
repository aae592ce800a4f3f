"""What the exports to CTranslate2 and to transformers both need of a model."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqtrain.errors import InputError
from seqtrain.model.transformer import Stack
from seqtrain.text.dictionary import Dictionary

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


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
