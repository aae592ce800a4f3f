"""From parallel text to a data directory, where the user says or in a cache."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
from pathlib import Path

import filelock

from seqtrain import __version__
from seqtrain.config.data import LanguageOptions
from seqtrain.config.options import Options, names_in
from seqtrain.config.preprocess import PreparationOptions, PreprocessSettings
from seqtrain.errors import InputError
from seqtrain.io.cache import cache_root
from seqtrain.io.files import PARTIAL_SUFFIX
from seqtrain.preprocess.build import build_directory
from seqtrain.preprocess.subsets import inputs_by_subset

logger = logging.getLogger(__name__)


def preprocess(settings: PreprocessSettings) -> None:
    """Write the data directory and log its report. After a failure, nothing has changed."""
    build_directory(settings)
    logger.info("wrote %s", settings.destdir)


def cached_directory(settings: Options) -> Path:
    """The data directory for the text that `settings` names, prepared unless it is in the cache.

    `settings` has the languages, PreparationOptions and CacheOptions. Its other options, the seed
    among them, play no part: runs that differ in those hold out the same pairs.
    """
    names = names_in(LanguageOptions, PreparationOptions)
    chosen = {name: value for name, value in settings.to_dict().items() if name in names}
    preparation = PreprocessSettings(given=settings.given & names, **chosen)
    preparation.validate()
    root = Path(getattr(settings, "data_cache", None) or cache_root())
    folder = root / _cache_key(preparation)
    with contextlib.ExitStack() as stack:
        if not folder.is_dir():
            try:
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(f"{folder}.lock"))
            except OSError as error:
                problem = f"the cache cannot be written: {error.strerror}."
                raise InputError(problem, "Choose a folder with --data-cache.", root) from None
        if not folder.is_dir():  # another process may have made it while this one waited
            for partial in root.glob(f".{folder.name}.*{PARTIAL_SUFFIX}"):
                shutil.rmtree(partial, ignore_errors=True)  # left by a job that was killed
            build_directory(dataclasses.replace(preparation, destdir=str(folder)))
    logger.info("the prepared data and its report are in %s", folder)
    return folder


def _cache_key(preparation: PreprocessSettings) -> str:
    """Of the settings and of the files' content; their paths do not matter."""
    key = {**preparation.to_dict(), "version": __version__, "workers": None}
    key.update(trainpref=None, validpref=None, testpref=None)
    if preparation.encoding is None:
        del key["encoding"]  # keeps the keys of caches from before this option existed
    for name in ("srcdict", "tgtdict", "sentencepiece_model", "bpe_codes"):
        key[name] = key[name] and _digest(getattr(preparation, name))
    key["text"] = {
        subset: [[source.format, *map(_digest, source.files)] for source in inputs]
        for subset, inputs in inputs_by_subset(preparation).items()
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
