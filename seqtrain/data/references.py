"""The original text of a validation or test subset, to score translations against.

Token ids cannot replace it, as they have lost unknown words and whatever the tokenizer normalised.
"""

import logging
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqtrain.data.layout import read_json, write_json
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class References:
    lines: list[str]
    words_were_split: bool
    subwords_were_split: bool
    """Which stages the tokenizer had. A stage that it lacked may already be applied to `lines`."""

    def save(self, stem: Path, ids: Iterable[np.ndarray]) -> None:
        """Save next to the subset's side that `stem` names. `ids` are these lines' token ids."""
        write_json(_path(stem), {"references": {**vars(self), "checksum": _checksum(ids)}})

    @classmethod
    def load(cls, stem: Path, ids: np.ndarray) -> "References | None":
        """Return None if there are no references, or another program has replaced the subset."""
        path = _path(stem)
        if not path.exists():
            return None
        stored = read_json(path, "references", dict)
        if stored.pop("checksum", None) != _checksum([ids]):
            logger.warning(f"{path} is not the text of {stem.name}, and is ignored")
            return None
        try:
            return cls(**stored)
        except TypeError:
            raise InputError("this file is damaged.", "Preprocess the text again.", path) from None

    @classmethod
    def joined(cls, parts: Sequence["References | None"]) -> "References | None":
        """Concatenate the parts. Return None unless all have references, tokenized alike."""
        present = [part for part in parts if part is not None]
        forms = {(part.words_were_split, part.subwords_were_split) for part in present}
        if len(present) < len(parts) or len(forms) > 1:
            return None
        return cls([line for part in present for line in part.lines], *forms.pop())


def _path(stem: Path) -> Path:
    return stem.with_name(f"references.{stem.name}.json")


def _checksum(ids: Iterable[np.ndarray]) -> int:
    checksum = 0
    for chunk in ids:
        checksum = zlib.crc32(chunk.astype("<i4").tobytes(), checksum)
    return checksum
