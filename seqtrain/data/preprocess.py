"""From parallel text to a data directory."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seqtrain import __version__
from seqtrain.config.data import LanguageOptions
from seqtrain.config.options import Options, declarations
from seqtrain.config.preprocess import PreparationOptions, PreprocessSettings
from seqtrain.data import indexed, layout
from seqtrain.data.codec import Codec
from seqtrain.data.corpus.dictionaries import build_dictionaries, given_dictionaries
from seqtrain.data.corpus.learning import learn_sentencepiece
from seqtrain.data.corpus.progress import Progress
from seqtrain.data.corpus.report import Side, subset_report
from seqtrain.data.corpus.selection import Subset, inputs_by_subset, select_subsets
from seqtrain.data.corpus.spool import Corpus
from seqtrain.data.corpus.staging import staged
from seqtrain.data.corpus.tokens import END, Tokens, tokenise
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.shape_advice import suggest_shapes
from seqtrain.data.subwords import sentencepiece_state
from seqtrain.data.symbols import EOS
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)


def preprocess(settings: PreprocessSettings) -> None:
    """Write the data directory and log its report. After a failure, nothing has changed."""
    destination = Path(settings.destdir)
    given = given_dictionaries(settings)
    codecs = _given_codecs(settings)
    _refuse_to_overwrite(settings, given, codecs)
    with staged(destination) as (output, scratch):
        report = list(_write_directory(settings, given, codecs, output, scratch))
        earlier = destination / layout.REPORT
        text = "".join(f"{line}\n" for line in report).encode(errors="backslashreplace")
        (output / layout.REPORT).write_bytes(
            (earlier.read_bytes() if earlier.exists() else b"") + text
        )
    for line in report:
        logger.info("%s", line)
    logger.info("wrote %s", destination)


def _write_directory(
    settings: PreprocessSettings,
    given: list[Dictionary | None],
    codecs: list[Codec],
    output: Path,
    scratch: Path,
) -> Iterator[str]:
    """Yields the report as it goes."""
    progress = Progress(sys.stderr.isatty() and not settings.no_progress_bar)
    subsets = select_subsets(settings, scratch, output, progress)
    codecs = codecs[: subsets[0].corpus.side_count] if subsets else codecs
    model = None
    if settings.spm_vocab_size:
        model = learn_sentencepiece(subsets[0].corpus, codecs, settings)
        codecs = [Codec({**codec.to_state(), **sentencepiece_state(model)}) for codec in codecs]
    tokens = [tokenise(s.corpus, codecs, settings.workers, scratch, progress) for s in subsets]
    dictionaries = build_dictionaries(settings, given, tokens[0] if tokens else [], model)
    for language, dictionary, codec in zip(settings.languages, dictionaries, codecs, strict=False):
        dictionary.save(output / layout.dictionary_name(language))
        name = layout.dictionary_name(language)
        yield f"{name}: {len(dictionary):,} entries; text is split by {codec.describe()}"
    layout.save_codecs(output, dict(zip(map(str, settings.languages), codecs, strict=False)))
    for subset, parts in zip(subsets, tokens, strict=True):
        sides = list(map(_side, settings.languages, parts, dictionaries))
        if not settings.dict_only:
            _write_subset(subset, sides, codecs, settings, output)
        yield from subset_report(subset, sides, settings)
    if settings.trainpref and not settings.only_source:
        yield from suggest_shapes(*(part.lengths for part in tokens[0])).splitlines()


def _given_codecs(settings: PreprocessSettings) -> list[Codec]:
    # A model that is about to be learned satisfies --bpe sentencepiece.
    options = dataclasses.replace(settings, bpe=None) if settings.spm_vocab_size else settings
    languages = (settings.source_lang, settings.target_lang)
    return [Codec.from_options(options, language or "en", Codec()) for language in languages]


def _refuse_to_overwrite(
    settings: PreprocessSettings, given: list[Dictionary | None], codecs: list[Codec]
) -> None:
    """Subsets can be added to a directory, but what its other subsets rely on must stay."""
    destination, remedy = Path(settings.destdir), "Choose another --destdir, or delete this one."
    for language, dictionary, codec in zip(settings.languages, given, codecs, strict=False):
        path = destination / layout.dictionary_name(language)
        if path.exists() and (dictionary is None or dictionary != Dictionary.load(path)):
            remedy += " To add subsets to it, pass its dictionaries as --srcdict and --tgtdict."
            raise InputError("this dictionary exists, and would be replaced.", remedy, path)
        if (
            path.exists()
            and codec != Codec()
            and layout.load_codec(destination, str(language)) not in (Codec(), codec)
        ):
            raise InputError("the data here was split by another tokeniser.", remedy, destination)
        for name, size in (("valid", settings.valid_size), ("test", settings.test_size)):
            if size and (path := destination / f"{name}.{language}").exists():
                raise InputError("the held-out text would replace this file.", remedy, path)


def _side(language: str | None, tokens: Tokens, dictionary: Dictionary) -> Side:
    ids = np.array(dictionary.indices(tokens.symbols), np.int32)
    ids[END] = EOS
    return Side(language, tokens, dictionary, ids)


def _write_subset(
    subset: Subset,
    sides: Sequence[Side],
    codecs: Sequence[Codec],
    settings: PreprocessSettings,
    output: Path,
) -> None:
    corpus, pair = subset.corpus, (settings.source_lang, settings.target_lang)
    for index, side in enumerate(sides):
        stem = output / layout.side_name(corpus.name, *pair, side.language)
        chunks = map(side.ids.take, side.tokens.chunks())
        if settings.dataset_impl == "mmap":
            indexed.write_mmap(stem, chunks, side.tokens.lengths, len(side.dictionary))
        elif settings.dataset_impl == "raw":
            _write_text(stem, corpus, index, codecs[index])
        else:
            indexed.write_legacy(stem, chunks, side.tokens.lengths)
        if subset.held_out:
            _write_text(output / f"{corpus.name}.{side.language}", corpus, index, Codec())
    corpus.origins().save(output / layout.origins_name(corpus.name, *pair))


def _write_text(path: Path, corpus: Corpus, side: int, codec: Codec) -> None:
    with open(path, "wb") as file:
        for sides in corpus.blocks():
            lines = sides[side]
            if codec != Codec():
                lines = list(map(" ".join, codec.encode_all(lines)))
            file.write("".join(f"{line}\n" for line in lines).encode())


def cached_directory(settings: Options) -> Path:
    """The data directory for the text that `settings` names, prepared unless it is in the cache.

    `settings` has the languages, PreparationOptions and CacheOptions. Its other options, the seed
    among them, play no part: runs that differ in those hold out the same pairs.
    """
    import filelock

    names = {d.name for group in (LanguageOptions, PreparationOptions) for d in declarations(group)}
    chosen = {name: value for name, value in settings.to_dict().items() if name in names}
    recipe = PreprocessSettings(given=settings.given & names, **chosen)
    recipe.validate()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(getattr(settings, "data_cache", None) or home / "seqtrain" / "data")
    folder = root / _cache_key(recipe)
    with contextlib.ExitStack() as stack:
        if not folder.is_dir():
            try:
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(f"{folder}.lock"))
            except OSError as error:
                problem = f"the cache cannot be written: {error.strerror}."
                raise InputError(problem, "Choose a folder with --data-cache.", root) from None
        if not folder.is_dir():  # another process may have made it while this one waited
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            preprocess(dataclasses.replace(recipe, destdir=str(partial)))
            partial.rename(folder)
    logger.info("the prepared data and its report are in %s", folder)
    return folder


def _cache_key(recipe: PreprocessSettings) -> str:
    """Of the settings and of the files' content; their paths do not matter."""
    key = {**recipe.to_dict(), "version": __version__, "workers": None}
    key.update(trainpref=None, validpref=None, testpref=None)
    for name in ("srcdict", "tgtdict", "sentencepiece_model", "bpe_codes"):
        key[name] = key[name] and _digest(key[name])
    key["text"] = {
        subset: [[source.format, *map(_digest, source.files)] for source in inputs]
        for subset, inputs in inputs_by_subset(recipe).items()
    }
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]


def _digest(path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        remedy = "Save the text to a file, or run `seqtrain preprocess` on it."
        raise InputError("only regular files can be cached.", remedy, path)
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", "Check the path.", path) from None
    return digest.hexdigest()
