"""Splits a line into sentences, and joins their translations. sentencex finds the boundaries."""

import re
from collections.abc import Sequence
from itertools import pairwise

import sentencex

from seqtrain.data.dataset import Dataset
from seqtrain.text.tokenizer import Tokenizer
from seqtrain.text.vocabulary import Vocabulary

_SAMPLED_SOURCES = 1000
_LETTER = re.compile(r"[^\W\d_]")
# Chinese and Japanese put no space after their punctuation, unless the text is tokenized.
_UNSPACED_END = re.compile(r"\S[\u3001-\u303f\uff01-\uff65][\u201d\u2019]?$")


def split_sentences(line: str, language: str) -> list[str]:
    """Return one or more sentences, which concatenate to the line."""
    starts, position, last_end = [0], 0, 0
    for part in sentencex.segment(re.split("[-_]", language)[0].lower(), line):
        position += len(part)
        if _LETTER.search(part):  # A list number or a lone symbol joins the text after it.
            if last_end and _is_between_words(line, last_end):
                starts.append(last_end)
            last_end = position
    return [line[start:stop] for start, stop in pairwise([*starts, len(line)])]


def _is_between_words(line: str, offset: int) -> bool:
    """A boundary inside "os.Path" or before "@@" is not, but Chinese needs no space."""
    before = line[offset - 1]
    return before.isspace() or not (before.isascii() or line.startswith("@@", offset))


def join_sentences(sentences: Sequence[str]) -> str:
    *leading, last = [sentence for sentence in sentences if sentence] or [""]
    return "".join(s if _UNSPACED_END.search(s) else f"{s} " for s in leading) + last


def multi_sentence_share(dataset: Dataset, vocabulary: Vocabulary) -> float:
    """Return the share of sources with more than one sentence, in an evenly spaced sample."""
    source = (dataset.unsampled or dataset).source
    sample = range(0, len(source), len(source) // _SAMPLED_SOURCES + 1)
    # Words may stay tokenized. That moves no boundary, and training then does not need Moses.
    subwords = Tokenizer(subwords=vocabulary.source_tokenizer.subwords)
    lines = (subwords.decode(vocabulary.source.decode(source[index])) for index in sample)
    several = sum(len(split_sentences(line, vocabulary.default_direction[0])) > 1 for line in lines)
    return several / max(len(sample), 1)
