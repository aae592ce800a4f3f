"""Translates plain text, for the `translate` command and `seqtrain.load`."""

import dataclasses
import heapq
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, islice, product
from typing import Any

from seqtrain.config.declarations import declarations
from seqtrain.config.decode import DEFAULT_BUFFER_LINES, TranslateSettings, TranslatorOptions
from seqtrain.config.parser import build, word_reader
from seqtrain.corpus.documents import locate
from seqtrain.corpus.foreign import refuse_foreign_output
from seqtrain.corpus.sides import read_sources
from seqtrain.data.sentence_splitting import join_sentences, split_sentences
from seqtrain.decode.glossary import Glossary
from seqtrain.decode.guard import Guard, Sentence, Translation
from seqtrain.decode.output import lines_to, progress_bar
from seqtrain.decode.pipeline import Ensemble
from seqtrain.decode.tally import DecodingTally, GuardTally
from seqtrain.decode.text import buffers
from seqtrain.errors import InputError
from seqtrain.io.text import BYTE_ORDER_MARK, name_of
from seqtrain.ops.cpu.hardware import keep_freed_memory

logger = logging.getLogger(__name__)


class Translator:
    """A model that is ready to translate. Create one with `load`.

    A multilingual model takes `source_lang` and `target_lang` in `load`, or in each call.
    """

    def __init__(self, settings: TranslatorOptions) -> None:
        self._ensemble = loaded = Ensemble(settings)
        self._pipeline = cache(loaded.pipeline)
        self._guard, self._settings = cache(self._new_guard), settings
        self._glossary = cache(partial(Glossary, settings.glossary)) if settings.glossary else None
        if languages := loaded.vocabulary.languages:
            languages.require_known(*loaded.requested)
        elif self._glossary:
            # Read the glossary now, so that a bad file is refused before waiting for input.
            self._glossary(self.source_lang, self.target_lang)

    @property
    def source_lang(self) -> str:
        return self._pipeline(None, None).vocabulary.source_lang

    @property
    def target_lang(self) -> str:
        return self._pipeline(None, None).vocabulary.target_lang

    def translate(
        self, lines: Iterable[str], source_lang: str | None = None, target_lang: str | None = None
    ) -> list[str]:
        """Return the best translation of each line, in order. A blank line stays blank."""
        return [best[0].text for best in self.nbest(lines, source_lang, target_lang)]

    def nbest(
        self, lines: Iterable[str], source_lang: str | None = None, target_lang: str | None = None
    ) -> Iterator[list[Translation]]:
        """Yield each line's n best translations, in order, reading a few thousand lines ahead."""
        if isinstance(lines, str | bytes):
            raise InputError("expected a list of lines, not one string.", "Write [line].")
        found = self._in_buffers(lines, source_lang=source_lang, target_lang=target_lang)
        return (best for buffer in found for best in buffer)

    def _in_buffers(
        self,
        lines: Iterable[str],
        size: int = DEFAULT_BUFFER_LINES,
        input_name: str = "the input",
        on_sentence: Callable[[], object] = lambda: None,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> Iterator[list[list[Translation]]]:
        """Yield the n best translations of `size` lines at a time."""

        def locate(number: int) -> str:
            return f"{input_name}, line {number + 1}"

        guard = self._guard(source_lang, target_lang)
        losses, faults = DecodingTally(guard.pipeline.vocabulary, locate), GuardTally(locate)
        for buffer in buffers(lines, size):
            read = [self._read(guard, line, number, input_name) for number, line in buffer]
            guard.translate([sentence for line in read for sentence in line], on_sentence)
            found = []
            for (number, line), sentences in zip(buffer, read, strict=True):
                best = _nbest_of_line([s.best for s in sentences], sampled=self._settings.sampling)
                found.append([guard.mended_line(line, t) for t in best] if sentences[1:] else best)
                faults.add(number, found[-1][0].faults)
                for sentence in sentences:
                    if sentence.source is not None:
                        losses.add(sentence.source, sentence.best)
            losses.warn(is_final=False)
            faults.warn(is_final=False)
            yield found
        losses.warn(is_final=True)
        faults.warn(is_final=True)

    def _new_guard(self, source_lang: str | None, target_lang: str | None) -> Guard:
        pipeline = self._pipeline(source_lang, target_lang)
        direction = pipeline.vocabulary.source_lang, pipeline.vocabulary.target_lang
        glossary = self._glossary(*direction) if self._glossary else None
        return Guard(pipeline, self._settings, glossary)

    def _read(self, guard: Guard, line: str, number: int, input_name: str) -> list[Sentence]:
        """Return a line's sentences, or none if it is blank or has one that is too long."""
        line, pipeline = line.lstrip(BYTE_ORDER_MARK), guard.pipeline
        splits = self._settings.split_sentences
        splits = pipeline.needs_splitting if splits is None else splits
        texts = split_sentences(line, pipeline.vocabulary.source_lang) if splits else [line]
        read = [guard.read(text, number, input_name, part) for part, text in enumerate(texts)]
        if None in read:
            return []
        return [s for s in read if s and (s.source is None or s.source.words)]


def _nbest_of_line(sentences: Sequence[list[Translation]], *, sampled: bool) -> list[Translation]:
    """Combine the n best translations, or the n samples, of each of a line's sentences."""
    if not sentences:
        return [Translation("", None)]
    if len(sentences) == 1:
        return sentences[0]

    def total(parts: Sequence[Translation]) -> float:
        return sum(part.score or 0.0 for part in parts)

    def merit(parts: Sequence[Translation]) -> tuple[bool, float]:
        """The guard's choices come first, even where a faulty hypothesis scores higher."""
        return all(part is best[0] for part, best in zip(parts, sentences, strict=False)), total(
            parts
        )

    count = max(map(len, sentences))
    chosen: list[tuple[Translation, ...]] = [()]
    if sampled:  # Picking the likeliest combinations would bias the samples.
        chosen = list(islice(zip(*map(cycle, sentences), strict=False), count))
    else:
        for options in sentences:
            longer = ((*start, option) for start, option in product(chosen, options))
            chosen = heapq.nlargest(count, longer, key=merit)
    return [
        Translation(
            join_sentences([part.text for part in parts]),
            total(parts) / len(parts),
            any(part.reached_limit for part in parts),
            tuple(sorted({fault for part in parts for fault in part.faults})),
        )
        for parts in chosen
    ]


def load(path: str | os.PathLike[str], **options: Any) -> Translator:
    """Load a checkpoint. `options` are the flags of `translate`, such as beam=4 or bf16=True."""
    known = {declaration.name: declaration for declaration in declarations(TranslatorOptions)}
    given = {}
    for name, value in {"path": path, **options}.items():
        if name not in known:
            raise InputError(f"load() has no option {name!r}.", "See `seqtrain translate --help`.")
        try:
            given[name] = None if value is None else word_reader(known[name])(str(value))
        except ValueError as error:
            raise InputError(f"load(), {name}: {error}, found {value!r}.") from None
    return Translator(build(TranslatorOptions, {k: v for k, v in given.items() if v is not None}))


def translate_text(settings: TranslateSettings) -> None:
    keep_freed_memory()
    translator = Translator(settings)
    languages = translator.source_lang, translator.target_lang
    is_typed = settings.input == "-" and sys.stdin.isatty()
    size = settings.buffer_size or (1 if is_typed else DEFAULT_BUFFER_LINES)
    as_json = settings.output_format == "jsonl" or settings.nbest > 1
    refuse_foreign_output(settings.output, translator.target_lang, as_json=as_json)
    count, started = 0, time.perf_counter()
    with (
        lines_to(settings.output, [locate(settings.input).path]) as write,
        progress_bar(None, settings.hides_progress or settings.quiet or is_typed) as bar,
    ):
        lines = read_sources(settings.input, *languages, settings.encoding)
        for buffer in translator._in_buffers(lines, size, name_of(settings.input), bar.update):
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
