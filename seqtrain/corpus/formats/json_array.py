"""Streams the items of a JSON array, which may be one line of any length."""

import json
import re
from collections.abc import Iterator
from typing import Any

from seqtrain.corpus.documents import Document
from seqtrain.corpus.foreign import JSON
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.io.text import decode

_MAX_ITEM_CHARACTERS = 16 << 20
_ARRAY_START = re.compile(r'\[( *\n|\s*[\[{]\s*("|\Z)|\s*\]?\Z)')
_SPACE = re.compile(r"[\s\ufeff]*")
_REMEDY = "Repair the file, or download it again if it is cut short."


def is_array(document: Document) -> bool:
    """Tell an array from JSON Lines, whose lines may be lists too: ["source", "target"]."""
    start = document.start.strip()
    is_one_list = document.suffix == ".json" and start.startswith("[") and "\n" not in start
    return is_one_list or bool(_ARRAY_START.match(start))


def read_items(document: Document, context: ReadContext) -> Iterator[tuple[int, Any]]:
    """Yield each item, with the line on which it starts. Arrays may be joined end to end."""
    text = _Text(decode(document.chunks(), document.name, context.options.encoding), document.name)
    is_first = True
    while text.peek():
        text.take("[")
        mark = text.take("]") if text.peek() == "]" else ","
        while mark == ",":
            line, item = text.value()
            if is_first and not isinstance(item, dict | list):
                raise JSON.error(document.name)
            yield line, item
            mark, is_first = text.take(",]"), False


class _Text:
    """A position in text that arrives in pieces."""

    def __init__(self, pieces: Iterator[str], path: str) -> None:
        self._pieces, self._path = pieces, path
        self._text, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            found = repr(mark) if mark else "the end of the file"
            raise self._error(f"expected {' or '.join(marks)}, found {found}", self._line)
        self._position += 1
        return mark

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_short = len(self._text) - self._position < _MAX_ITEM_CHARACTERS
                if is_short and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._position, error.pos)
                limit = "" if is_short else f", or an item is over {_MAX_ITEM_CHARACTERS >> 20} MiB"
                raise self._error(error.msg.removesuffix(" at") + limit, line) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), self._line) from None
            line = self._line
            self._advance(end)
            return line, value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the unread text, so that a long item is parsed only a few times."""
        pieces, size = [self._text[self._position :]], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > len(pieces[0]):
                break
        if size:
            self._text, self._position = "".join(pieces), 0
        return bool(size)

    def _error(self, cause: str, line: int) -> InputError:
        return InputError(f"this is not JSON: {cause}.", _REMEDY, self._path, line)
