"""`interactive`: translates lines as they come, and prints fairseq's lines in input order."""

import logging
import time
from collections.abc import Iterator

from seqtrain.config.decoding import GenSubsetOptions, InteractiveSettings
from seqtrain.config.options import declarations
from seqtrain.search.loading import System, load_system
from seqtrain.search.output import hypothesis_lines, lines_to
from seqtrain.search.sources import Source, buffers
from seqtrain.text.chunks import name_of
from seqtrain.text.lines import read_lines

logger = logging.getLogger(__name__)


def interact(settings: InteractiveSettings) -> None:
    system = load_system(settings)
    for declaration in declarations(GenSubsetOptions):
        if declaration.name in settings.given:
            logger.warning(f"{declaration.flag} has no effect in interactive")
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    if settings.input == "-":
        logger.info("ready: one sentence a line, and Ctrl-D to end")
    name = name_of(settings.input)
    with lines_to("-") as write:
        for buffer in buffers(read_lines(settings.input), max(settings.buffer_size, 1)):
            read = (system.reader.read(line, number, name) for number, line in buffer)
            write(_translated(system, [source for source in read if source]))


def _translated(system: System, sources: list[Source]) -> Iterator[str]:
    started = time.perf_counter()
    found = {
        source.number: hypotheses for source, hypotheses in system.decoder.decode_each(sources)
    }
    seconds = (time.perf_counter() - started) / max(len(sources), 1)
    for source in sources:
        yield f"S-{source.number}\t{system.source.tokens(source.ids)}"
        yield f"W-{source.number}\t{seconds:.3f}\tseconds"
        yield from hypothesis_lines(source.number, found[source.number], system.target)
