"""The cache of the data directories that `train` prepares from --trainpref."""

import errno
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from seqtrain.config.data import LanguageOptions
from seqtrain.config.declarations import declarations, names_in
from seqtrain.config.effects import Effect
from seqtrain.config.multilingual import LanguagePairOptions
from seqtrain.config.options import Options
from seqtrain.config.preprocess import KeepOptions, PreparationOptions, TrainingTextSettings
from seqtrain.corpus.inputs import CorpusInput
from seqtrain.data import layout
from seqtrain.errors import USER_ERRORS, InputError, RunError, cause_of
from seqtrain.io import permissions
from seqtrain.io.cache import built_folder, cache_root, is_intact, local_file, usable_entry
from seqtrain.metrics.log import HEADLINE, is_brief, restrict_log_files
from seqtrain.preprocess.corpus import TextSize
from seqtrain.preprocess.directions import find_pairs, text_paths
from seqtrain.preprocess.prepare import build_directory
from seqtrain.preprocess.report import headline_of
from seqtrain.preprocess.subsets import PairInputs, read_context
from seqtrain.preprocess.vocabulary import ModelVocabulary
from seqtrain.text.language_names import direction_in_path
from seqtrain.version import __version__

logger = logging.getLogger(__name__)

_CHOSEN_SIZE = "spm_vocab_size.txt"


class CachedText(NamedTuple):
    digest: str
    """A hash of the text files' content."""
    key: str
    """The name of the directory in the cache."""
    pieces: int | None
    """The --spm-vocab-size that the directory was prepared with."""
    limits: list[int] | None = None
    """The most tokens that a held-out source and target could have."""


def cached_directory(
    settings: Options,
    model: ModelVocabulary | None = None,
    *,
    choose_size: Callable[[TextSize], int] | None = None,
    limits: list[int] | None = None,
    earlier: CachedText | None = None,
) -> tuple[str, CachedText]:
    """Return the data directory for the text that `settings` names, preparing it if needed.

    Only the languages, the options of preparation and the `limits` on held-out pairs affect the
    directory. The seed does not, so runs with different seeds hold out the same pairs.
    `choose_size` replaces --spm-vocab-size once the text has been read. `earlier` is a resumed
    run's directory, which is reused if the text is unchanged. The report is logged either way.
    """
    names = names_in(LanguageOptions, LanguagePairOptions, PreparationOptions, KeepOptions)
    chosen = {name: value for name, value in settings.to_dict().items() if name in names}
    preparation = TrainingTextSettings(given=settings.given & names, job_limits=limits, **chosen)
    preparation.validate()
    root = cache_root(getattr(settings, "data_cache", None))
    pairs = find_pairs(preparation)
    digest = _text_digest(pairs)
    if not preparation.old_text_rules and (earlier is None or earlier.digest != digest):
        _refuse_copies(pairs)
    if (
        earlier
        and earlier.digest == digest
        and is_intact(usable_entry(root / Path(earlier.key).name))
    ):
        text = earlier
    else:
        if choose_size is not None:
            size = _chosen_size(root, preparation, digest, choose_size)
            preparation = replace(preparation, spm_vocab_size=size)
        key = _key(preparation, digest, model)
        text = CachedText(digest, key, preparation.spm_vocab_size, limits)
        _build(
            root / text.key,
            lambda new: build_directory(replace(preparation, destdir=str(new)), model),
        )
    folder = usable_entry(root / Path(text.key).name)
    sources = list(text_paths(pairs))
    permissions.restrict(folder, sources)  # The text may have become private since.
    restrict_log_files(sources)
    for line in (folder / layout.REPORT).read_text("utf-8").split("\n")[:-1]:
        logger.info("%s", line)
        if is_brief() and (headline := headline_of(line)):
            logger.info("%s", headline, extra=HEADLINE)
    logger.info("the prepared data and its report are in %s", folder)
    return str(folder), text


def _refuse_copies(pairs: list[PairInputs]) -> None:
    for pair in pairs:
        for source in pair.inputs["train"]:
            source.refuse_same_sides(read_context(pair.settings))


def _chosen_size(
    root: Path,
    preparation: TrainingTextSettings,
    digest: str,
    choose_size: Callable[[TextSize], int],
) -> int:
    """Return the cached vocabulary size for this text. Computing it also prepares the directory."""

    def prepare(size_folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=size_folder) as built:
            _, size = build_directory(replace(preparation, destdir=built), choose_size=choose_size)
            key = _key(replace(preparation, spm_vocab_size=size), digest, None)
            _build(
                root / key,
                partial(shutil.copytree, built, copy_function=shutil.move, dirs_exist_ok=True),
            )
        (size_folder / _CHOSEN_SIZE).write_text(str(size))

    size_folder = _build(root / f"size-{_key(preparation, digest, None)}", prepare)
    return int((size_folder / _CHOSEN_SIZE).read_text())


def _build(folder: Path, build: Callable[[Path], object]) -> Path:
    try:
        return built_folder(folder, build)
    except RunError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and (
            isinstance(cause, USER_ERRORS) or cause.errno == errno.EROFS
        ):
            problem = f"the cache cannot be written: {cause_of(cause)}."
            raise InputError(problem, "Choose a folder with --data-cache.", folder.parent) from None
        raise


def _key(preparation: TrainingTextSettings, digest: str, model: ModelVocabulary | None) -> str:
    """Hash everything that affects the directory. A file counts by its content, not its path."""
    key: dict[str, Any] = {"version": __version__, "text": digest}
    key["limits"] = preparation.length_limits
    for option in declarations(TrainingTextSettings):
        if option.effect & Effect.PREPARATION and preparation.is_used(option.name):
            value = getattr(preparation, option.name)
            if option.spec.path and value:
                value = [_file_digest(path) for path in (value if option.is_list else [value])]
            key[option.name] = value
    if model is not None:
        key["model"] = [model.vocabulary.to_state(), model.with_dictionaries]
    return _hash(key)


def _text_digest(pairs: list[PairInputs]) -> str:
    digest = cache(_file_digest)  # One archive may hold many inputs.
    return _hash(
        [
            [
                pair.corpora,
                {
                    subset: [
                        [
                            source.format,
                            source.is_reversed,
                            _is_named_backwards(source, pair.settings),
                            *(digest(file.path) + file.fragment for file in source.documents),
                        ]
                        for source in inputs
                    ]
                    for subset, inputs in pair.inputs.items()
                },
            ]
            for pair in pairs
        ]
    )


def _is_named_backwards(source: CorpusInput, languages: LanguageOptions) -> bool:
    """The name of a file that holds both sides may decide the order of its columns."""
    direction = languages.source_lang, languages.target_lang
    return len(source.files) == 1 and direction_in_path(source.files[0], *direction) == "reverse"


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def _file_digest(path: str) -> str:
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
