"""`translate`: streams a text through a Translator."""

import dataclasses
import json
import logging
import sys
import time

from seqtrain.backends.cpu.allocator import keep_freed_memory
from seqtrain.config.decoding import DEFAULT_BUFFER_LINES, TranslateSettings
from seqtrain.errors import InputError
from seqtrain.search.output import lines_to, progress_bar
from seqtrain.search.translator import Translation, Translator
from seqtrain.storage.files import same_place
from seqtrain.text.chunks import name_of
from seqtrain.text.lines import read_lines

logger = logging.getLogger(__name__)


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
        lines = read_lines(settings.input)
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
