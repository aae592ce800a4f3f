"""Finds the text of each pair of --lang-pairs. A direction and its reverse share their text."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from seqtrain.config.multilingual import Direction
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.corpus.inputs import CorpusInput, find_named, pair_prefixes, split_names
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.preprocess.subsets import PairInputs, check_format_flags, read_context
from seqtrain.text.language_names import direction_in_path

logger = logging.getLogger(__name__)

_WHERE_TEXT_IS = (
    "A prefix P stands for the files P.SRC-TGT.LANG, or else P.LANG. A table must name its "
    "languages in its header or in its file name, as train.en-de.tsv does."
)


def find_pairs(settings: PreprocessSettings) -> list[PairInputs]:
    """Return the inputs of each pair of --lang-pairs, or else of the one pair of -s and -t."""
    pairs = _find_several(settings) if settings.lang_pairs else [PairInputs.find(settings)]
    check_format_flags(settings, pairs)
    return pairs


def text_paths(pairs: list[PairInputs]) -> Iterator[str]:
    """Yield the path or URL of each text file."""
    for pair in pairs:
        for source in chain(*pair.inputs.values()):
            yield from (document.path for document in source.documents)


def _find_several(settings: PreprocessSettings) -> list[PairInputs]:
    pairs: dict[Direction, PairInputs] = {}
    for source, target in settings.directions:
        if (target, source) not in pairs:
            pair_settings = replace(settings, source_lang=source, target_lang=target)
            pairs[source, target] = PairInputs(pair_settings)
    contexts = {direction: read_context(pair.settings) for direction, pair in pairs.items()}
    for split, words in settings.text_by_split.items():
        names = split_names(words, next(iter(contexts.values())))
        found = [_inputs_by_pair(name, contexts) for name in names]
        for direction, pair in pairs.items():
            groups = [by_pair[direction] for by_pair in found]
            if split == "train" and not any(groups):
                problem = f"{' '.join(names)} holds no training text for {'-'.join(direction)}."
                raise InputError(problem, _WHERE_TEXT_IS)
            pair.add(split, groups)
    return list(pairs.values())


def _inputs_by_pair(
    name: str, contexts: dict[Direction, ReadContext]
) -> dict[Direction, list[CorpusInput]]:
    """Return the inputs that one name gives each pair. At least one pair must get some."""
    errors: list[InputError] = []
    seen: set[str] = set()
    found = {pair: _find_inputs(name, context, errors, seen) for pair, context in contexts.items()}
    if any(found.values()):
        if unread := seen - {source.files[0] for inputs in found.values() for source in inputs}:
            warning = "these hold no text for any of --lang-pairs, and are left out: %s. %s"
            logger.warning(warning, ", ".join(sorted(unread)), _WHERE_TEXT_IS)
        return found
    cause = f" The first problem was: {errors[0]}" if errors else ""
    raise InputError(f"this holds no text for any of --lang-pairs.{cause}", _WHERE_TEXT_IS, name)


def _find_inputs(
    name: str, context: ReadContext, errors: list[InputError], seen: set[str]
) -> list[CorpusInput]:
    """Return the inputs with text for one pair, and add to `errors` why others have none."""
    for prefix in pair_prefixes(name, context):
        try:
            inputs = find_named(prefix, context)
        except InputError as error:
            errors += [error] if prefix == name else []
            continue
        if any(document.is_pipe for found in inputs for document in found.documents):
            remedy = "Save the text to a file."
            raise InputError("a pipe cannot be read once for each pair.", remedy, name)
        seen.update(found.files[0] for found in inputs)
        if inputs := [fit for found in inputs if (fit := _fit_to_pair(found, context, errors))]:
            return inputs
    return []


def _fit_to_pair(
    corpus: CorpusInput, context: ReadContext, errors: list[InputError]
) -> CorpusInput | None:
    """Return the input, reversed if necessary, or None if it has no text for the context's pair."""
    if corpus.format == "paired":
        return corpus
    source, target = context.source_lang, context.target_lang
    # Malformed records are skipped here, and reported when the text is read in full.
    preview = ReadContext(
        context.options, source, target, remove_malformed=lambda *_: None, skips_blank=True
    )
    try:
        if next(corpus.blocks(preview), None) is None:
            return None
    except InputError as error:
        errors.append(error)
        return None
    if not preview.log.unnamed_sides:
        return corpus
    # Unnamed columns could hold any language, so only the file's name gives the direction.
    if (direction := direction_in_path(corpus.files[0], source, target)) is None:
        return None
    return replace(corpus, is_reversed=direction == "reverse" and preview.log.unnamed_sides == 2)
