"""Recognises a sentence in another spelling.

Two spellings may differ in case, white space, punctuation, Unicode form and HTML escapes. That
covers what tokenizers and their normalisation change, and the marks that subwords carry.
"""

import html
import sys
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache

import numpy as np

from seqtrain.text.tokenizer import WORD_START

_LINES_AT_ONCE = 256
# The upper half of a weight is a sum of hashes. The lower half is 1, and 0 until it is computed.
_weights = np.zeros(sys.maxunicode + 1, np.uint64)


def plain_form(text: str) -> str:
    """Return what all spellings of a text share. If it is all punctuation, that counts."""
    decomposed = unicodedata.normalize("NFKD", html.unescape(text))
    return "".join(map(_letters, decomposed)) or "".join(decomposed.split())


def letter_sums(texts: Sequence[str]) -> np.ndarray:
    """Return a number ([N] uint32) for each text, which is equal for equal plain forms.

    It ignores the order of the letters, and so is quick enough to compute for a whole corpus.
    """
    sums = np.zeros(len(texts), np.uint32)
    for start in range(0, len(texts), _LINES_AT_ONCE):
        lines = [html.unescape(t) if "&" in t else t for t in texts[start : start + _LINES_AT_ONCE]]
        codes = np.frombuffer("\n".join([*lines, ""]).encode("utf-32-le"), "<u4")
        weights = _weights.take(codes)
        if not weights.min():
            for code in np.unique(codes[weights == 0]).tolist():
                total = sum(zlib.crc32(letter.encode()) ** 2 >> 8 for letter in _letters(chr(code)))
                _weights[code] = (total % 2**32 << 32) + 1
            weights = _weights.take(codes)
        sizes = np.fromiter(map(len, lines), np.int64) + 1
        sums[start : start + len(lines)] = np.add.reduceat(weights, sizes.cumsum() - sizes) >> 32
    return sums


@cache
def _letters(character: str) -> str:
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(filter(_is_letter, folded))


def _is_letter(character: str) -> bool:
    """Digits, accents and symbols count too, and so do characters that Unicode has yet to name."""
    category = unicodedata.category(character)
    return category[0] not in "PZ" and category not in ("Cc", "Cf") and character != WORD_START
