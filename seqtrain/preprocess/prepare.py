"""From parallel text to a data directory, where the user says or in a cache."""

import contextlib
import dataclasses
import errno
import filecmp
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from seqtrain import __version__
from seqtrain.config.data import LanguageOptions
from seqtrain.config.finetune import VocabularyOptions
from seqtrain.config.multilingual import LanguagePairOptions
from seqtrain.config.options import Options, names_in
from seqtrain.config.preprocess import (
    SPM_OPTIONS_OF_VERSION_1,
    PreparationOptions,
    PreprocessSettings,
)
from seqtrain.data import indexed, layout
from seqtrain.data.references import References
from seqtrain.errors import USER_ERRORS, InputError, RunError, cause_of
from seqtrain.io.cache import built_folder, cache_root, local_file
from seqtrain.io.outputs import add_to_directory
from seqtrain.preprocess.adapting import adapted
from seqtrain.preprocess.corpus import Corpus, ProgressBars
from seqtrain.preprocess.directions import find_pairs
from seqtrain.preprocess.report import IndexedSide, subset_report, suggest_shapes
from seqtrain.preprocess.subsets import PairInputs, Subset, keep_held_out_apart, read_subsets
from seqtrain.preprocess.subwords import learn_multilingual, learn_sentencepiece
from seqtrain.preprocess.tokens import END, Tokens, tokenize
from seqtrain.preprocess.vocabulary import build_dictionaries, given_dictionaries
from seqtrain.text.coverage import Coverage
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_REMEDY = "Choose another --destdir, or delete what is there."
_TOKENIZER_FILES = (
    "sentencepiece_model",
    "target_sentencepiece_model",
    "bpe_codes",
    "target_bpe_codes",
    "gpt2_vocab_bpe",
    "gpt2_encoder_json",
)


def preprocess(settings: PreprocessSettings) -> None:
    """The `preprocess` command."""
    build_directory(settings)
    logger.info("wrote %s", settings.destdir)


def cached_directory(settings: Options) -> Path:
    """The data directory for the text that `settings` names, prepared unless it is in the cache.

    `settings` has the languages, PreparationOptions and CacheOptions. Its other options, the seed
    among them, play no part: runs that differ in those hold out the same pairs.
    """
    names = names_in(LanguageOptions, LanguagePairOptions, PreparationOptions)
    chosen = {name: value for name, value in settings.to_dict().items() if name in names}
    preparation = PreprocessSettings(given=settings.given & names, **chosen)
    preparation.validate()
    root = Path(getattr(settings, "data_cache", None) or cache_root())
    folder = root / _cache_key(preparation)
    try:
        built_folder(
            folder, lambda new: build_directory(dataclasses.replace(preparation, destdir=str(new)))
        )
    except RunError as error:
        cause = error.__cause__
        if not isinstance(cause, OSError) or not (
            isinstance(cause, USER_ERRORS) or cause.errno == errno.EROFS
        ):
            raise
        problem = f"the cache cannot be written: {cause_of(cause)}."
        raise InputError(problem, "Choose a folder with --data-cache.", root) from None
    logger.info("the prepared data and its report are in %s", folder)
    return folder


def build_directory(settings: PreprocessSettings) -> None:
    """Write the data directory and log its report. After a failure, nothing has changed."""
    destination = Path(settings.destdir)
    given = given_dictionaries(settings)
    with contextlib.ExitStack() as stack:
        try:
            output = stack.enter_context(add_to_directory(destination, _is_dictionary))
        except RunError as error:
            problem = f"the data directory {error.problem}"
            raise InputError(problem, "Choose another folder.", destination) from None
        pairs = find_pairs(settings)
        tokenizers = _given_tokenizers(settings, pairs)
        for pair, own in zip(pairs, tokenizers, strict=True):
            _refuse_to_overwrite(pair, given, own)
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            report = list(
                _write_directory(settings, pairs, given, tokenizers, output, Path(scratch))
            )
        _refuse_to_replace_subsets(output, destination)
        if (destination / layout.REPORT).exists():
            shutil.copy(destination / layout.REPORT, output)
        with open(output / layout.REPORT, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in report)
    for line in report:
        logger.info("%s", line)


def _is_dictionary(name: str) -> bool:
    """Until the dictionaries are in place, the same command can be run again."""
    return name.startswith("dict.")


def _write_directory(
    settings: PreprocessSettings,
    pairs: list[PairInputs],
    given: list[Dictionary | None],
    tokenizers: list[list[Tokenizer]],
    output: Path,
    scratch: Path,
) -> Iterator[str]:
    """Yields the report as it goes. `tokenizers` are those of each pair's sides."""
    progress = ProgressBars(sys.stderr.isatty() and not settings.no_progress_bar)
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in pairs]
    subsets = [
        read_subsets(pair, folder, output, progress)
        for pair, folder in zip(pairs, folders, strict=True)
    ]
    keep_held_out_apart(subsets)
    if settings.spm_vocab_size:
        tokenizers = _with_learned_model(
            settings, pairs, [each[0].corpus for each in subsets], tokenizers
        )
    adapts = settings.adapts_vocabulary
    known: dict[Any, Tokens] | None = {} if settings.lang_pairs or adapts else None
    if adapts:

        def split(corpus: Corpus, own: Sequence[Tokenizer]) -> list[Tokens]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            return tokenize(corpus, own, settings.workers, folder, progress, known)

        corpora = [each[0].corpus for each in subsets]
        languages = [list(map(str, pair.settings.languages)) for pair in pairs]
        given, tokenizers = adapted(corpora, languages, given, tokenizers, settings, split)
    tokens = [
        [tokenize(s.corpus, own, settings.workers, folder, progress, known) for s in each]
        for each, own, folder in zip(subsets, tokenizers, folders, strict=True)
    ]
    training = [each[0] for each in tokens] if settings.trainpref else []
    dictionaries = build_dictionaries(
        settings, given, list(chain(*training)), list(chain(*tokenizers))
    )
    yield from _write_vocabulary(pairs, dictionaries, tokenizers, output)
    for pair, each, parts, own in zip(pairs, subsets, tokens, tokenizers, strict=True):
        if settings.lang_pairs:
            yield "{} and {}:".format(*pair.settings.languages)
        for subset, part in zip(each, parts, strict=True):
            sides = list(map(_index_side, pair.settings.languages, part, dictionaries))
            if not settings.dict_only:
                _write_subset(subset, sides, own, pair.settings, output)
            yield from subset_report(subset, sides, settings)
        if settings.trainpref and not settings.dict_only:
            _write_coverage(pair.settings, given, each[0].corpus, parts[0], output)
            _write_corpus_sizes(pair, each[0].corpus, output)
    if settings.trainpref and not settings.only_source:
        lengths = (
            np.concatenate([part.lengths for part in side]) for side in zip(*training, strict=True)
        )
        yield from suggest_shapes(*lengths).splitlines()


def _with_learned_model(
    settings: PreprocessSettings,
    pairs: list[PairInputs],
    training: list[Corpus],
    tokenizers: list[list[Tokenizer]],
) -> list[list[Tokenizer]]:
    if not settings.lang_pairs:
        return [learn_sentencepiece(training[0], tokenizers[0], settings)]
    names = [list(map(str, pair.settings.languages)) for pair in pairs]
    by_language = dict(zip(chain(*names), chain(*tokenizers), strict=True))
    model = learn_multilingual(training, names, by_language, settings)
    return [[Tokenizer(side.words, model) for side in own] for own in tokenizers]


def _write_vocabulary(
    pairs: list[PairInputs],
    dictionaries: list[Dictionary],
    tokenizers: list[list[Tokenizer]],
    output: Path,
) -> Iterator[str]:
    by_language: dict[str, Tokenizer] = {}
    for pair, own in zip(pairs, tokenizers, strict=True):
        for language, dictionary, tokenizer in zip(
            pair.settings.languages, dictionaries, own, strict=False
        ):
            if str(language) not in by_language:
                by_language[str(language)], name = tokenizer, layout.dictionary_name(language)
                dictionary.save(output / name)
                entries = f"{len(dictionary):,} entries"
                yield f"{name}: {entries}; text is split by {tokenizer.describe()}"
    layout.save_tokenizers(output, by_language, earlier=Path(pairs[0].settings.destdir))


def _write_corpus_sizes(pair: PairInputs, training: Corpus, output: Path) -> None:
    """So that training can give each name of --trainpref a weight and a tag."""
    if (count := len(pair.corpora)) > 1:
        corpus_of_file = np.repeat(np.arange(count), pair.corpora)
        sizes = np.bincount(corpus_of_file[training.measures["file"]], minlength=count)
        name = layout.corpora_name("train", pair.settings.source_lang, pair.settings.target_lang)
        layout.write_json(output / name, {"sizes": sizes.tolist()})


def _write_coverage(
    settings: PreprocessSettings,
    given: Sequence[Dictionary | None],
    corpus: Corpus,
    training: Sequence[Tokens],
    output: Path,
) -> None:
    """For fine-tuning, which sees only ids: what a given dictionary lacks of the training text."""
    for side, (dictionary, tokens) in enumerate(zip(given, training, strict=False)):
        if dictionary is not None:
            path = ", ".join(corpus.target_files if side else corpus.files)
            name = layout.coverage_name(
                "train", settings.source_lang, settings.target_lang, settings.languages[side]
            )
            layout.save_coverage(output / name, Coverage.of(path, tokens.counts(), dictionary))


def _given_tokenizers(
    settings: PreprocessSettings, pairs: list[PairInputs]
) -> list[list[Tokenizer]]:
    # A model that is about to be learned satisfies --bpe sentencepiece.
    options = dataclasses.replace(settings, bpe=None) if settings.spm_vocab_size else settings
    source = Tokenizer.from_options(options, "en", Tokenizer())
    target = Tokenizer.from_options(options.for_target(), "en", Tokenizer())
    return [
        [source.for_language(own.source_lang or "en"), target.for_language(own.target_lang or "en")]
        for own in (pair.settings for pair in pairs)
    ]


def _index_side(language: str | None, tokens: Tokens, dictionary: Dictionary) -> IndexedSide:
    ids = np.array(dictionary.indices(tokens.symbols), np.int32)
    ids[END] = dictionary.eos
    return IndexedSide(language, tokens, dictionary, ids)


def _write_subset(
    subset: Subset,
    sides: Sequence[IndexedSide],
    tokenizers: Sequence[Tokenizer],
    settings: PreprocessSettings,
    output: Path,
) -> None:
    corpus, source_lang, target_lang = subset.corpus, settings.source_lang, settings.target_lang
    for index, side in enumerate(sides):
        stem = output / layout.side_name(corpus.name, source_lang, target_lang, side.language)
        chunks = map(side.ids.take, side.tokens.chunks())
        if settings.dataset_impl == "mmap":
            indexed.write_mmap(stem, chunks, side.tokens.lengths, len(side.dictionary))
        elif settings.dataset_impl == "raw":
            _write_text(stem, corpus, index, tokenizers[index])
        else:
            indexed.write_legacy(stem, chunks, side.tokens.lengths)
        if corpus.name != "train" and len(sides) > 1:  # both sides, for either direction
            lines = [line for block in corpus.blocks() for line in block[index]]
            references = References(
                lines,
                words_were_split=tokenizers[index].words is not None,
                subwords_were_split=tokenizers[index].subwords is not None,
            )
            references.save(stem, map(side.ids.take, side.tokens.chunks()))
        if subset.held_out:
            _write_text(output / f"{corpus.name}.{side.language}", corpus, index, Tokenizer())
    corpus.origins().save(output / layout.origins_name(corpus.name, source_lang, target_lang))


def _write_text(path: Path, corpus: Corpus, side: int, tokenizer: Tokenizer) -> None:
    with open(path, "wb") as file:
        for sides in corpus.blocks():
            lines = sides[side]
            if tokenizer != Tokenizer():
                lines = list(map(" ".join, tokenizer.encode_all(lines)))
            file.write("".join(f"{line}\n" for line in lines).encode())


def _refuse_to_overwrite(
    pair: PairInputs, given: list[Dictionary | None], tokenizers: list[Tokenizer]
) -> None:
    settings, folder = pair.settings, Path(pair.settings.destdir)
    for language, dictionary, tokenizer in zip(settings.languages, given, tokenizers, strict=False):
        path = folder / layout.dictionary_name(language)
        if path.exists() and (dictionary is None or dictionary != Dictionary.load(path)):
            remedy = f"{_REMEDY} To add subsets, pass its dictionaries as --srcdict and --tgtdict."
            raise InputError("this dictionary exists, and would be replaced.", remedy, path)
        if any(folder.glob("dict.*")):
            _require_same_tokenizer(
                folder, str(language), tokenizer, learns_model=bool(settings.spm_vocab_size)
            )
        for name, size in (("valid", settings.valid_size), ("test", settings.test_size)):
            if size and (path := folder / f"{name}.{language}").exists():
                raise InputError("the held-out text would replace this file.", _REMEDY, path)
    for path in _stale_targets(pair):
        raise InputError("these targets would not belong to the new sources.", _REMEDY, path)


def _refuse_to_replace_subsets(new: Path, folder: Path) -> None:
    """The same command may run again. What lies in a folder without dictionaries is unfinished."""
    if not any(folder.glob("dict.*")):
        return
    for path in sorted(folder / name for name in os.listdir(new)):
        subset = re.match(r"(train|valid|test)\d*(?=\.|$)", path.name)
        if subset and path.exists() and not filecmp.cmp(path, new / path.name, shallow=False):
            remedy = f"Choose another --destdir, or delete the files {subset[0]}.* there."
            raise InputError(f"other text would replace the subset {subset[0]}.", remedy, path)


def _require_same_tokenizer(
    folder: Path, language: str, tokenizer: Tokenizer, *, learns_model: bool
) -> None:
    stored = layout.load_tokenizer(folder, language)
    other_model = tokenizer.sentencepiece_model not in (None, stored.sentencepiece_model)
    if stored.sentencepiece_model and (learns_model or other_model):
        problem = "the data here was split by this model, which would be replaced."
        raise InputError(problem, _REMEDY, layout.sentencepiece_path(folder, language))
    # A stage that the flags leave out may have been applied to the text already.
    for before, now in ((stored.words, tokenizer.words), (stored.subwords, tokenizer.subwords)):
        if before and now and before != now:
            raise InputError("the data here was split by another tokenizer.", _REMEDY, folder)


def _stale_targets(pair: PairInputs) -> Iterator[Path]:
    settings = pair.settings
    if settings.only_source and settings.target_lang and not settings.dict_only:
        for name in pair.inputs:
            stem = layout.side_name(
                name, settings.source_lang, settings.target_lang, settings.target_lang
            )
            paths = (Path(settings.destdir, stem + suffix) for suffix in (".idx", ""))
            yield from filter(Path.exists, paths)


def _cache_key(preparation: PreprocessSettings) -> str:
    """Of the settings and of the files' content; their paths do not matter."""
    key = {**preparation.to_dict(), "version": __version__, "workers": None}
    key.update(trainpref=None, validpref=None, testpref=None)
    for name in ("srcdict", "tgtdict", *_TOKENIZER_FILES):
        key[name] = key[name] and _digest(getattr(preparation, name))
    key["trim_keep"] = list(map(_digest, preparation.trim_keep))
    # An option that version 0.1 lacked counts only if it changes the data, so its keys stay.
    as_before = {
        **dict.fromkeys(["encoding", "target_sentencepiece_model", "target_bpe_codes"]),
        **dict.fromkeys(["gpt2_vocab_bpe", "gpt2_encoder_json"]),
        "spm_symbols": [],
        "lang_pairs": [],
        "spm_per_language": False,
        **SPM_OPTIONS_OF_VERSION_1,
        **VocabularyOptions().to_dict(),
    }
    for name, value in as_before.items():
        if key[name] == value or name in preparation.unused_in_any_group():
            del key[name]
    digest = functools.cache(_digest)  # An archive may hold many inputs.
    pairs = find_pairs(preparation)
    texts = [
        {
            subset: [
                [source.format, *(digest(file.path) + file.fragment for file in source.documents)]
                + ["reversed"] * source.is_reversed
                for source in inputs
            ]
            for subset, inputs in pair.inputs.items()
        }
        for pair in pairs
    ]
    key["text"] = texts if preparation.lang_pairs else texts[0]
    if len(pairs[0].corpora) > 1:
        key["corpora"] = [pair.corpora for pair in pairs]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]


def _digest(path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        remedy = "Save the text to a file, or run `seqtrain preprocess` on it."
        raise InputError("only regular files can be cached.", remedy, path)
    digest = hashlib.sha256()
    try:
        with open(local_file(path), "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", "Check the path.", path) from None
    return digest.hexdigest()
