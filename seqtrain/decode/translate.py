"""Plain text in, plain text out: the `translate` command and `seqtrain.load`."""

import dataclasses
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seqtrain.config.decode import DEFAULT_BUFFER_LINES, DecodingOptions, TranslateSettings
from seqtrain.config.options import declarations
from seqtrain.config.parser import build, word_reader
from seqtrain.decode.output import lines_to, progress_bar
from seqtrain.decode.pipeline import load_pipeline
from seqtrain.decode.text import buffers
from seqtrain.errors import InputError
from seqtrain.io.files import same_place
from seqtrain.io.text import BYTE_ORDER_MARK, name_of, read_lines
from seqtrain.ops.cpu.hardware import keep_freed_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Translation:
    text: str
    score: float | None
    """Log-probability in nats over length ** lenpen; None for a line that was not translated."""


class Translator:
    """A model that is ready to translate. `load` makes one."""

    def __init__(self, settings: DecodingOptions) -> None:
        self._pipeline = load_pipeline(settings)
        self.source_lang = self._pipeline.vocabulary.source_lang
        self.target_lang = self._pipeline.vocabulary.target_lang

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
        pipeline = self._pipeline
        for buffer in buffers(lines, size):
            results = {number: [Translation("", None)] for number, _ in buffer}
            texts = ((number, line.lstrip(BYTE_ORDER_MARK)) for number, line in buffer)
            read = (pipeline.reader.read(line, number, input_name) for number, line in texts)
            sources = [source for source in read if source and source.words]
            for source, hypotheses in pipeline.generator.decode_each(sources):
                results[source.number] = [
                    Translation(pipeline.target.text(h.tokens), h.score) for h in hypotheses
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


def translate_text(settings: TranslateSettings) -> None:
    for flag, path in (("--input", settings.input), *(("--path", p) for p in settings.paths)):
        if "-" not in (path, settings.output) and same_place(path, settings.output):
            raise InputError(f"--output would replace {flag}.", "Choose another name.", path)
    keep_freed_memory()
    translator = Translator(settings)
    is_typed = settings.input == "-" and sys.stdin.isatty()
    size = settings.buffer_size or (1 if is_typed else DEFAULT_BUFFER_LINES)
    as_json = settings.output_format == "jsonl" or settings.nbest > 1
    count, started = 0, time.perf_counter()
    with (
        lines_to(settings.output) as write,
        progress_bar(None, settings.hides_progress or settings.quiet or is_typed) as bar,
    ):
        lines = read_lines(settings.input, encoding=settings.encoding)
        for buffer in translator.in_buffers(lines, size, name_of(settings.input), bar.update):
            numbered = enumerate(buffer, count + 1)
            write(_json_line(n, best) if as_json else best[0].text for n, best in numbered)
            count += len(buffer)
            if bar.disable and len(buffer) >= DEFAULT_BUFFER_LINES and not settings.quiet:
                logger.info(f"{count:,} lines so far")
    if not settings.quiet:
        logger.info(f"translated {count:,} lines in {time.perf_counter() - started:.1f}s")


def _json_line(number: int, translations: list[Translation]) -> str:
    nbest = [dataclasses.asdict(translation) for translation in translations]
    return json.dumps({"line": number, **nbest[0], "nbest": nbest}, ensure_ascii=False)
