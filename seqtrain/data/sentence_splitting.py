"""Splits a line into sentences, and joins their translations. sentencex finds the boundaries."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import sentencex

from seqtrain.text.language_names import usual_code

_LETTER = re.compile(r"[^\W\d_]")
# Chinese and Japanese put no space after their punctuation, unless the text is tokenized.
_UNSPACED_END = re.compile(r"\S[\u3001-\u303f\uff01-\uff65][\u201d\u2019]?$")
# sentencex panics on a space of several bytes, and Rust's strings cannot hold a lone surrogate.
_UNREADABLE = re.compile(r"[^\S\x00-\x7f]|[\ud800-\udfff]")
_QUOTES = "\"'`\u00ab\u00bb\u2018-\u201f\u2039\u203a\u300a-\u300f\uff02"
_BRACKETS = r"()\[\]\uff08\uff09"
_APOSTROPHE = r"(?<=\w)['\u2019]\w"
_QUOTE = re.compile(f"(?!{_APOSTROPHE})[{_QUOTES}]")
_QUOTE_OR_BRACKET = re.compile(f"(?!{_APOSTROPHE})[{_QUOTES}{_BRACKETS}]")


def split_sentences(line: str, language: str) -> list[str]:
    """Return one or more sentences, which concatenate to the line."""
    code, text = splitting_code(language), _UNREADABLE.sub(" ", line)
    ends = [
        start + end
        for start, stop in pairwise([0, *_ends(text, code)])
        for end in (*_ends_in_quotations(text[start:stop], code), stop - start)
    ]
    # A list number or a lone symbol joins the text after it.
    ends = [stop for start, stop in pairwise([0, *ends]) if _LETTER.search(text, start, stop)]
    starts = [end for end in ends[:-1] if _is_between_words(text, end)]
    return [line[start:stop] for start, stop in pairwise([0, *starts, len(line)])]


def splitting_code(language: str) -> str:
    """sentencex knows each language by one code, and applies English rules to any other."""
    name = re.split("[-_]", language)[0].lower()
    return usual_code(name) or name


def _ends(text: str, code: str) -> Iterator[int]:
    return accumulate(map(len, sentencex.segment(code, text)))


def _ends_in_quotations(sentence: str, code: str) -> Iterator[int]:
    """sentencex never splits a quotation, so split the text again with spaces for its marks.

    Brackets count as such marks only around whole sentences.
    """
    marks = _QUOTE_OR_BRACKET if sentence.lstrip().startswith(("(", "[", "\uff08")) else _QUOTE
    plain = marks.sub(" ", sentence)
    if plain == sentence:
        return
    for start, end in pairwise([0, *_ends(plain, code)][:-1]):
        gap_start = start + len(plain[start:end].rstrip())
        gap = sentence[gap_start:end]
        if not gap.strip():
            yield end
        elif gap[0].isspace() and not gap[-1].isspace():  # The next sentence opens a quotation.
            yield end - len(gap.lstrip())
        # A mark that closes a quotation may come before words such as "John asked".


def _is_between_words(line: str, offset: int) -> bool:
    """A boundary inside "os.Path" or before "@@" is not, but Chinese needs no space."""
    before = line[offset - 1]
    return before.isspace() or not (before.isascii() or line.startswith("@@", offset))


def join_sentences(sentences: Sequence[str]) -> str:
    *leading, last = [sentence for sentence in sentences if sentence] or [""]
    return "".join(s if _UNSPACED_END.search(s) else f"{s} " for s in leading) + last
