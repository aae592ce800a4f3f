"""The data that a command is given: its vocabulary, and its subsets as pairs."""

import copy
import dataclasses
import hashlib
import logging
import os
import re
from functools import cached_property
from pathlib import Path

import numpy as np

from seqtrain.config.data import DataOptions
from seqtrain.data import layout
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.folder import Folder
from seqtrain.data.sentences import (
    JoinedSentences,
    Pairs,
    RemappedSentences,
    Sentences,
    TruncatedSentences,
)
from seqtrain.data.symbols import SPECIAL_SYMBOLS, UNK
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError

logger = logging.getLogger(__name__)

_FINGERPRINT_SENTENCES = 50_000


class DataDirectory:
    """Of DIR1:DIR2:..., the first holds the dictionaries and all subsets but the training one."""

    def __init__(self, options: DataOptions) -> None:
        if not options.data:
            raise InputError(
                "no data directory was given.",
                "Name one that `seqtrain preprocess` made as the first argument.",
            )
        self._options, self._locations = options, _locations(options.data)
        self._first = self._open(self._locations[0], options.source_lang, options.target_lang)
        self.source_lang, self.target_lang = self._first.languages
        self._dictionaries: dict[str, Dictionary] = {}
        self._tables: dict[str, np.ndarray] = {}
        self._training: tuple[object, Pairs] | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        languages = self._first.languages
        source, target = map(self._dictionary, languages)
        codecs = (layout.load_codec(self._first.path, language) for language in languages)
        return Vocabulary(*languages, source, target, *codecs)

    def has_shards(self, name: str) -> bool:
        return self._first.has(layout.numbered(name, 1))

    def subset(self, name: str, max_source_positions: int, *, combine: bool = False) -> Pairs:
        """With `combine`, NAME1, NAME2, ... follow NAME."""
        shards = self._first.shards(name) if combine else [name]
        return self._load(self._first, shards, max_source_positions)

    def training(self, subset: str, epoch: int, max_source_positions: int) -> Pairs:
        """The pairs of an epoch (from 1); the same object for as long as they are the same."""
        location = self._locations[(epoch - 1) % len(self._locations)]
        key = (location, subset, max_source_positions)
        if self._training is None or self._training[0] != key:
            folder = self._open(location, *self._first.languages)
            self._require_same_dictionaries(folder)
            repeats = max(1, self._options.upsample_primary)
            pairs = self._load(folder, folder.shards(subset), max_source_positions, repeats)
            self._training = key, pairs
        return self._training[1]

    def validation_subsets(
        self,
        listed: str,
        max_source_positions: int,
        *,
        combine: bool = False,
        ignore_unused: bool = False,
    ) -> list[Pairs]:
        """The subsets of --valid-subset A,B. A valid1 that would go unused is refused."""
        names = listed.split(",")
        unused = [shard for shard in self._first.shards("valid")[1:] if shard not in names]
        if unused and "valid" in names and not (combine or ignore_unused):
            raise InputError(
                f"the subset {', '.join(unused)} would not be used.",
                "List it in --valid-subset, or add --combine-val or --ignore-unused-valid-subsets.",
                self._first.path,
            )
        return [self.subset(name, max_source_positions, combine=combine) for name in names]

    def fingerprint(self, subset: str) -> str:
        """Of every length and an even sample of the ids, whatever the path and the format."""
        pairs = self.subset(subset, np.iinfo(np.int32).max, combine=True)
        sample = np.arange(0, len(pairs), len(pairs) // _FINGERPRINT_SENTENCES + 1)
        repeats = max(1, self._options.upsample_primary) if self.has_shards(subset) else 1
        digest = hashlib.sha256(f"{len(self._locations)} {repeats}".encode())
        for side in (pairs.source, pairs.target):
            if side is not None:
                digest.update(side.lengths.astype("<i4").tobytes())
                digest.update(side.gather(sample).astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    def remapped_to(self, vocabulary: Vocabulary) -> "DataDirectory":
        """The same text in the ids of another vocabulary, such as a checkpoint's."""
        remapped = copy.copy(self)
        remapped.vocabulary, remapped._tables, remapped._training = vocabulary, {}, None
        for language, theirs, codec in (
            (self.source_lang, vocabulary.source, vocabulary.source_codec),
            (self.target_lang, vocabulary.target, vocabulary.target_codec),
        ):
            has_dictionary = (self._first.path / layout.dictionary_name(language)).exists()
            if not has_dictionary or self._dictionary(language) == theirs:
                continue
            our_model = layout.load_codec(self._first.path, language).sentencepiece_model
            if our_model and codec.sentencepiece_model not in (None, our_model):
                raise self._mismatch("was split by another SentencePiece model than the model's")
            remapped._tables[language] = self._id_table(language, theirs)
        return remapped

    def _id_table(self, language: str, theirs: Dictionary) -> np.ndarray:
        ours, specials = self._dictionary(language), len(SPECIAL_SYMBOLS)
        table = np.array([*range(specials), *theirs.indices(ours.symbols[specials:])])
        lost = table[specials:] == UNK
        counts = np.array(ours.counts[specials:], float)
        if counts[lost].sum() > counts.sum() / 2:
            raise self._mismatch(f"has {language} tokens that are mostly unknown to the model")
        logger.warning(
            "the %s dictionary of the data is not the model's, so ids are translated by symbol: "
            "%d symbols are shared, and %d become <unk>",
            *(language, (~lost).sum(), lost.sum()),
        )
        return table

    def _mismatch(self, cause: str) -> InputError:
        remedy = "Check -s and -t, and preprocess the text as the model's training text was."
        return InputError(f"this data {cause}.", remedy, self._first.path)

    def _open(self, location: str, source_lang: str | None, target_lang: str | None) -> Folder:
        path = Path(location)
        if "://" in location:
            from seqtrain.storage.cache import local_directory  # fsspec is slow to import

            path = local_directory(location)
        return Folder(path, source_lang, target_lang, raw=self._options.dataset_impl == "raw")

    def _dictionary(self, language: str) -> Dictionary:
        if language not in self._dictionaries:
            self._dictionaries[language] = self._first.dictionary(language)
        return self._dictionaries[language]

    def _require_same_dictionaries(self, folder: Folder) -> None:
        for language in folder.languages if folder.path != self._first.path else ():
            path = folder.path / layout.dictionary_name(language)
            if path.exists() and folder.dictionary(language) != self._dictionary(language):
                raise InputError(
                    f"this dictionary differs from the one in {self._first.path}.",
                    "Preprocess every directory with the same --srcdict and --tgtdict.",
                    path,
                )

    def _load(self, folder: Folder, shards: list[str], limit: int, repeats: int = 1) -> Pairs:
        parts = [self._read(folder, shard) for shard in shards]
        if len(parts) == 1 and repeats > 1:
            logger.warning("--upsample-primary has no effect, as there is no %s1", shards[0])
        pairs = parts[0] if len(parts) == 1 else _joined(parts[:1] * repeats + parts[1:])
        if self._options.truncate_source:
            pairs = _truncated(pairs, limit)
        return pairs

    def _read(self, folder: Folder, shard: str) -> Pairs:
        source, target = folder.languages
        target_dictionary = self._dictionary(target) if folder.has_target(shard) else None
        pairs = folder.read(shard, self._dictionary(source), target_dictionary)
        targets = None if pairs.target is None else self._remapped(pairs.target, target)
        sources = self._remapped(pairs.source, source)
        return dataclasses.replace(pairs, source=sources, target=targets)

    def _remapped(self, sentences: Sentences, language: str) -> Sentences:
        table = self._tables.get(language)
        return sentences if table is None else RemappedSentences(sentences, table)


def _locations(data: str) -> list[str]:
    """Splits DIR1:DIR2, but not a URL at its scheme or port."""
    if os.path.exists(data):
        return [data]
    return re.findall(r"(?:\w+::)*[\w+]+://[^/:]*(?::\d+)?[^:]*|[^:]+", data) or [data]


def _joined(parts: list[Pairs]) -> Pairs:
    targets = [part.target for part in parts if part.target is not None]
    if 0 < len(targets) < len(parts):
        lacking = next(part.name for part in parts if part.target is None)
        raise InputError(f"the shard {lacking} has no target side, but others have.")

    def locate(index: int) -> str:
        for part in parts:
            if index < len(part):
                break
            index -= len(part)
        return part.locate(index)

    source = JoinedSentences([part.source for part in parts])
    return Pairs(parts[0].name, source, JoinedSentences(targets) if targets else None, locate)


def _truncated(pairs: Pairs, limit: int) -> Pairs:
    cut = np.flatnonzero(pairs.source.lengths > limit)
    if not len(cut):
        return pairs
    logger.warning(
        "%s: --truncate-source cut %d sources to %d tokens, end marker included (first: %s)",
        *(pairs.name, len(cut), limit, pairs.locate(cut[0])),
    )
    return dataclasses.replace(pairs, source=TruncatedSentences(pairs.source, limit))
