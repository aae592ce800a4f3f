"""Finds the parallel text of each direction, and reads its pairs with their files and lines."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from seqtrain.config.multilingual import Direction
from seqtrain.config.preprocess import FormatOptions, PreprocessSettings
from seqtrain.corpus.inputs import CorpusInput, split_names
from seqtrain.errors import InputError
from seqtrain.preprocess.directions import find_pairs
from seqtrain.preprocess.subsets import read_context

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    file: str
    line: int
    source: str
    reference: str


@dataclass(frozen=True)
class ParallelText:
    """What one name of --testpref or --trainpref holds in one direction."""

    name: str
    direction: Direction
    inputs: list[CorpusInput]
    settings: PreprocessSettings

    @property
    def paths(self) -> list[str]:
        return [document.path for corpus in self.inputs for document in corpus.documents]

    def pairs(self) -> Iterator[Pair]:
        context, has_text = read_context(self.settings), False
        for corpus in self.inputs:
            # Only a table of several languages has gaps. Other blank lines count, as in sacreBLEU.
            context.skips_blank = bool(self.settings.lang_pairs) and corpus.format != "paired"
            for lines, (sources, references) in corpus.blocks(context):
                has_text = has_text or any(map(str.strip, references))
                rows = zip(lines, sources, references, strict=True)
                yield from (Pair(corpus.files[0], *row) for row in rows)
        for line in context.log.describe():
            logger.info("%s", line)
        for warning in context.log.warnings:
            logger.warning("%s", warning)
        if not has_text:
            problem = f"there is no text in {self.direction[1]} here."
            raise InputError(problem, "Check the file.", self.inputs[0].files[-1])


def find_texts(
    words: Sequence[str], directions: Sequence[Direction], options: FormatOptions
) -> list[ParallelText]:
    """Find each name's text as `train` does, in all of the directions that it has."""
    by_direction = [
        PreprocessSettings(source_lang=source, target_lang=target, **options.to_dict())
        for source, target in directions
    ]
    texts = []
    for name in split_names(words, read_context(by_direction[0])):
        errors = {}
        for direction, settings in zip(directions, by_direction, strict=True):
            try:
                texts.append(_find(name, direction, settings, is_alone=len(directions) == 1))
            except InputError as error:
                errors["-".join(direction)] = error
        if len(errors) == len(directions):
            cause = next(iter(errors.values()))
            problem = cause.problem.replace("--lang-pairs", ", ".join(errors))
            raise InputError(problem, cause.remedy, cause.path, cause.line)
        if errors:
            logger.info(f"{name} has no text for {', '.join(errors)}")
    return texts


def _find(
    name: str, direction: Direction, settings: PreprocessSettings, *, is_alone: bool
) -> ParallelText:
    """As under --lang-pairs, P may mean P.SRC-TGT, and a table must then name its languages."""

    def find(lang_pairs: list[str]) -> ParallelText:
        chosen = replace(settings, testpref=[name], lang_pairs=lang_pairs)
        return ParallelText(name, direction, find_pairs(chosen)[0].inputs["test"], chosen)

    if not is_alone:
        return find(["-".join(direction)])
    try:
        return find([])
    except InputError:
        with suppress(InputError):
            return find(["-".join(direction)])
        raise
