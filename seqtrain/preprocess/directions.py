"""Finds the text of each pair of --lang-pairs. A direction and its reverse share one."""

import dataclasses
from collections.abc import Iterator
from itertools import chain

from seqtrain.config.multilingual import Direction
from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.corpus.inputs import CorpusInput, find_named, split_names
from seqtrain.corpus.rows import ReadContext
from seqtrain.errors import InputError
from seqtrain.preprocess.subsets import PairInputs, check_format_flags, read_context
from seqtrain.text import language_names

_NO_LANGUAGE = "qqq"  # ISO 639 keeps it for private use
_MAY_LACK_LANGUAGES = ("tsv", "csv", "xlsx", "jsonl", "parquet")
_WHERE_TEXT_IS = (
    "A prefix P stands for the files P.SRC-TGT.LANG, or else P.LANG. A table must name its "
    "languages in its header, or in its own name, as train.en-de.tsv does."
)

_ByPair = dict[Direction, list[CorpusInput]]


def find_pairs(settings: PreprocessSettings) -> list[PairInputs]:
    """Just that of -s and -t, if there is no --lang-pairs."""
    pairs = _find_several(settings) if settings.lang_pairs else [PairInputs.find(settings)]
    check_format_flags(settings, pairs)
    return pairs


def _find_several(settings: PreprocessSettings) -> list[PairInputs]:
    pairs: dict[Direction, PairInputs] = {}
    for source, target in settings.directions:
        if (target, source) not in pairs:
            own = dataclasses.replace(settings, source_lang=source, target_lang=target)
            pairs[source, target] = PairInputs(own)
    contexts = {direction: read_context(pair.settings) for direction, pair in pairs.items()}
    for split, words in settings.text_by_split.items():
        names = split_names(words, next(iter(contexts.values())))
        found = [_find_everywhere(name, contexts) for name in names]
        for direction, pair in pairs.items():
            groups = [each.get(direction, []) for each in found]
            if split == "train" and not any(groups):
                problem = f"{' '.join(names)} holds no training text for {'-'.join(direction)}."
                raise InputError(problem, _WHERE_TEXT_IS)
            pair.add(split, groups)
    return list(pairs.values())


def _find_everywhere(name: str, contexts: dict[Direction, ReadContext]) -> _ByPair:
    """What one name holds of each pair. It must hold some of one."""
    found: _ByPair = {}
    errors: list[InputError] = []
    for direction, context in contexts.items():
        if inputs := next(filter(None, _candidates(name, context, errors)), None):
            found[direction] = inputs
    if found:
        return found
    cause = f" As for {'-'.join(next(iter(contexts)))}: {errors[0]}" if errors else ""
    raise InputError(f"this holds no text for any of --lang-pairs.{cause}", _WHERE_TEXT_IS, name)


def _candidates(
    name: str, context: ReadContext, errors: list[InputError]
) -> Iterator[list[CorpusInput]]:
    source, target = context.source_lang, context.target_lang
    for prefix in (f"{name}.{source}-{target}", f"{name}.{target}-{source}", name):
        try:
            inputs = find_named(prefix, context)
        except InputError as error:
            errors += [error] if prefix == name else []
            continue
        if any(document.is_pipe for document in chain.from_iterable(i.documents for i in inputs)):
            remedy = "Save the text to a file."
            raise InputError("a pipe cannot be read once for each pair.", remedy, name)
        yield [held for each in inputs if (held := _as_held(each, context, errors))]


def _as_held(
    source: CorpusInput, context: ReadContext, errors: list[InputError]
) -> CorpusInput | None:
    """`source`, if it has text in the context's two languages."""
    first, second = context.source_lang, context.target_lang
    if source.format == "paired":
        return source
    if source.format in _MAY_LACK_LANGUAGES and (
        _gives_text(source, context, first, _NO_LANGUAGE, [])
        or _gives_text(source, context, _NO_LANGUAGE, second, [])
    ):  # Its columns would pass for any language, so only its name can tell.
        name = "/".join(source.files[0].split("/")[-2:])
        if language_names.names_direction(name, second, first):
            source = dataclasses.replace(source, is_reversed=True)
        elif not language_names.names_direction(name, first, second):
            return None
    return source if _gives_text(source, context, first, second, errors) else None


def _gives_text(
    source: CorpusInput,
    like: ReadContext,
    first: str | None,
    second: str | None,
    errors: list[InputError],
) -> bool:
    """Malformed records pass here, so that reading the text reports them."""
    context = ReadContext(
        like.options, first, second, remove_malformed=lambda *_: None, skips_blank=True
    )
    try:
        return next(source.blocks(context), None) is not None
    except InputError as error:
        errors.append(error)
        return False
