"""Plain text in, plain text out: `seqtrain.load(path).translate(lines)`."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seqtrain.config.decoding import DEFAULT_BUFFER_LINES, DecodingOptions
from seqtrain.config.options import declarations
from seqtrain.config.parser import build, word_reader
from seqtrain.errors import InputError
from seqtrain.search.loading import load_system
from seqtrain.search.sources import buffers
from seqtrain.text.lines import BYTE_ORDER_MARK


@dataclass(frozen=True)
class Translation:
    text: str
    score: float | None
    """Log-probability in nats over length ** lenpen; None for a line that was not translated."""


class Translator:
    """A model that is ready to translate. `load` makes one."""

    def __init__(self, settings: DecodingOptions) -> None:
        self._system = load_system(settings)
        self.source_lang = self._system.vocabulary.source_lang
        self.target_lang = self._system.vocabulary.target_lang

    def translate(self, lines: Iterable[str]) -> list[str]:
        """The best translation of each line, in order. A blank line stays blank."""
        return [translations[0].text for translations in self.nbest(lines)]

    def nbest(self, lines: Iterable[str]) -> Iterator[list[Translation]]:
        """Each line's n best translations, in order. It reads a few thousand lines ahead."""
        if isinstance(lines, str | bytes):
            raise InputError("expected a list of lines, not one string.", "Write [line].")
        return (best for buffer in self.in_buffers(lines) for best in buffer)

    def in_buffers(
        self,
        lines: Iterable[str],
        size: int = DEFAULT_BUFFER_LINES,
        input_name: str = "the input",
        on_sentence: Callable[[], object] = lambda: None,
    ) -> Iterator[list[list[Translation]]]:
        """`nbest` for `size` lines at a time, for a caller that streams."""
        system = self._system
        for buffer in buffers(lines, size):
            results = {number: [Translation("", None)] for number, _ in buffer}
            texts = ((number, line.lstrip(BYTE_ORDER_MARK)) for number, line in buffer)
            read = (system.reader.read(line, number, input_name) for number, line in texts)
            sources = [source for source in read if source and source.words]
            for source, hypotheses in system.decoder.decode_each(sources):
                results[source.number] = [
                    Translation(system.target.text(h.tokens), h.score) for h in hypotheses
                ]
                on_sentence()
            yield list(results.values())


def load(path: str | os.PathLike[str], **options: Any) -> Translator:
    """Load a checkpoint. `options` are the flags of `translate`, such as beam=4 or bf16=True."""
    known = {declaration.name: declaration for declaration in declarations(DecodingOptions)}
    given = {}
    for name, value in {"path": path, **options}.items():
        if name not in known:
            raise InputError(f"load() has no option {name!r}.", "See `seqtrain translate --help`.")
        try:
            given[name] = None if value is None else word_reader(known[name])(str(value))
        except ValueError as error:
            raise InputError(f"load(), {name}: {error}, found {value!r}.") from None
    return Translator(build(DecodingOptions, {k: v for k, v in given.items() if v is not None}))
