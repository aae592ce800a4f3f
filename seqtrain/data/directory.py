"""The data that a command is given: its vocabulary, and its subsets as datasets."""

import copy
import dataclasses
import logging
import os
import re
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from seqtrain.config.data import DataOptions
from seqtrain.config.train import ValidSubsetOptions
from seqtrain.data import layout
from seqtrain.data.coverage import Coverage
from seqtrain.data.dataset import (
    Dataset,
    InMemorySentences,
    JoinedSentences,
    RemappedSentences,
    Sentences,
    TruncatedSentences,
)
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.indexed import data_path, index_path, read_indexed
from seqtrain.data.layout import Origins
from seqtrain.data.references import References
from seqtrain.data.vocabulary import Vocabulary
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines

logger = logging.getLogger(__name__)


class _DataFiles:
    """The files of one language pair in one local directory."""

    def __init__(
        self, path: Path, source_lang: str | None, target_lang: str | None, *, raw: bool
    ) -> None:
        """A language that is None is taken from the names of the files."""
        try:
            self._names = {entry.name for entry in path.iterdir()}
        except OSError as error:
            problem = f"this is no data directory: {error.strerror}."
            raise InputError(problem, "`seqtrain preprocess` makes one.", path) from None
        self.path, self._raw = path, raw
        self.languages = self._languages(source_lang, target_lang)

    def has(self, split: str) -> bool:
        return self._direction(split) is not None

    def shards(self, split: str) -> list[str]:
        """`split`, then split1, split2, ... up to the first gap."""
        names = [split]
        while self.has(name := layout.numbered(split, len(names))):
            names.append(name)
        return names

    def has_target(self, split: str) -> bool:
        stem = self._stem(split, self.languages[1])
        return self._exists(stem.name) or data_path(stem).name in self._names

    def dictionary(self, language: str) -> Dictionary:
        path = self.path / layout.dictionary_name(language)
        if path.name not in self._names:
            present = ", ".join(sorted(n for n in self._names if n.startswith("dict."))) or "none"
            remedy = f"Check -s and -t, or copy it here. The dictionaries here: {present}."
            raise InputError("there is no such dictionary.", remedy, path)
        return Dictionary.load(path)

    def read(self, split: str, source: Dictionary, target: Dictionary | None) -> Dataset:
        source_stem, target_stem = (self._stem(split, language) for language in self.languages)
        sources = self._sentences(source_stem, source)
        targets = None if target is None else self._sentences(target_stem, target)
        if targets is not None and len(targets) != len(sources):
            raise InputError(
                f"{source_stem} has {len(sources):,} sentences, but {target_stem} has "
                f"{len(targets):,}.",
                "Align the two texts line by line and preprocess them anew.",
            )
        origins = cache(lambda: self._origins(split, len(sources)))

        @cache
        def references() -> References | None:
            if targets is None:
                return None
            return References.load(target_stem, targets.gather(np.arange(len(targets))))

        return Dataset(
            split, sources, targets, lambda index: origins().locate(index), references=references
        )

    def coverage(self, split: str, language: str) -> Coverage | None:
        """What `preprocess` noted, if it was given the dictionary."""
        name = layout.coverage_name(split, *(self._direction(split) or self.languages), language)
        return layout.load_coverage(self.path / name) if name in self._names else None

    def _languages(self, source: str | None, target: str | None) -> tuple[str, str]:
        if source and target:
            return source, target
        pairs = layout.language_pairs(self._names)
        fitting = [p for p in pairs if source in (None, p[0]) and target in (None, p[1])]
        fitting = fitting or [(b, a) for a, b in pairs if b == source or a == target]
        if len(fitting) == 1:
            return fitting[0]
        if not pairs:
            remedy = "Turn text into a data directory with `seqtrain preprocess`."
            raise InputError("there is no binarised data here.", remedy, self.path)
        listed = ", ".join("-".join(pair) for pair in pairs)
        problem = f"the languages are not clear; this directory holds {listed}."
        raise InputError(problem, "Name them with -s and -t.", self.path)

    def _exists(self, stem: str) -> bool:
        return (stem if self._raw else index_path(Path(stem)).name) in self._names

    def _direction(self, split: str) -> tuple[str, str] | None:
        """The order of the languages in this split's file names."""
        source, target = self.languages
        for first, second in ((source, target), (target, source)):
            if self._exists(layout.side_name(split, first, second, source)):
                return first, second
        return None

    def _stem(self, split: str, language: str) -> Path:
        if direction := self._direction(split):
            return self.path / layout.side_name(split, *direction, language)
        source, target = self.languages
        stem = layout.side_name(split, source, target, source)
        splits = sorted(filter(self.has, {name.partition(".")[0] for name in self._names} - {""}))
        if stem in self._names or f"{stem}.idx" in self._names:
            remedy = f"{'Leave out' if self._raw else 'Add'} --dataset-impl raw."
        elif splits:
            remedy = f"Its subsets are: {', '.join(splits)}."
        else:
            remedy = "Check -s and -t against the names of the files."
        missing = stem if self._raw else f"{stem}.idx"
        raise InputError(f"there is no subset {split!r} ({missing}).", remedy, self.path)

    def _sentences(self, stem: Path, dictionary: Dictionary) -> Sentences:
        if self._raw:
            return InMemorySentences(dictionary.encode(line.split()) for line in read_lines(stem))
        return read_indexed(stem, len(dictionary))

    def _origins(self, split: str, count: int) -> Origins:
        name = layout.origins_name(split, *(self._direction(split) or self.languages))
        if name in self._names and (origins := Origins.load(self.path / name)).count == count:
            return origins
        return Origins([str(self._stem(split, self.languages[0]))], [(0, 0, 1)], count)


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
        self._training: tuple[object, Dataset] | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.source_lang,
            self.target_lang,
            self._dictionary(self.source_lang),
            self._dictionary(self.target_lang),
            layout.load_tokenizer(self._first.path, self.source_lang),
            layout.load_tokenizer(self._first.path, self.target_lang),
        )

    def has_shards(self, name: str) -> bool:
        return self._first.has(layout.numbered(name, 1))

    def subset(self, name: str, max_source_positions: int, *, combine: bool = False) -> Dataset:
        """With `combine`, NAME1, NAME2, ... follow NAME."""
        shards = self._first.shards(name) if combine else [name]
        return self._load(self._first, shards, max_source_positions)

    def training(self, subset: str, epoch: int, max_source_positions: int) -> Dataset:
        """The pairs of an epoch (from 1); the same object for as long as they are the same."""
        location = self._locations[(epoch - 1) % len(self._locations)]
        key = (location, subset, max_source_positions)
        if self._training is None or self._training[0] != key:
            files = self._open(location, *self._first.languages)
            self._require_same_dictionaries(files)
            repeats = max(1, self._options.upsample_primary)
            dataset = self._load(files, files.shards(subset), max_source_positions, repeats)
            self._training = key, dataset
        return self._training[1]

    def validation_subsets(
        self, options: ValidSubsetOptions, max_source_positions: int
    ) -> list[Dataset]:
        """The subsets of --valid-subset A,B. A valid1 that would go unused is refused."""
        names, combine = options.valid_subset.split(","), options.combine_valid_subsets
        unused = [shard for shard in self._first.shards("valid")[1:] if shard not in names]
        if unused and "valid" in names and not (combine or options.ignore_unused_valid_subsets):
            raise InputError(
                f"the subset {', '.join(unused)} would not be used.",
                "List it in --valid-subset, or add --combine-val or --ignore-unused-valid-subsets.",
                self._first.path,
            )
        return [self.subset(name, max_source_positions, combine=combine) for name in names]

    def fingerprint(self, subset: str) -> str:
        """A part for each directory, between colons. A later one that cannot be read has none."""
        parts = [self._fingerprint(self._first, subset)]
        for location in self._locations[1:]:
            try:
                parts.append(
                    self._fingerprint(self._open(location, *self._first.languages), subset)
                )
            except InputError as error:  # it may yet be written, while earlier epochs train
                logger.warning("%s must be ready by its epoch: %s", location, error.problem)
                parts.append("")
        return ":".join(parts)

    def _fingerprint(self, files: _DataFiles, subset: str) -> str:
        shards = files.shards(subset)
        repeats = max(1, self._options.upsample_primary) if len(shards) > 1 else 1
        dataset = self._load(files, shards, np.iinfo(np.int32).max)
        return dataset.fingerprint(prefix=f"{len(self._locations)} {repeats}")

    def coverage(self, subset: str, language: str, dictionary: Dictionary) -> Coverage | None:
        """How well a model's dictionary spells the training text, if the files can tell."""
        ours = self._dictionary(language)
        if ours == dictionary:
            return self._first.coverage(subset, language)
        counts = {ours.symbols[index]: ours.counts[index] for index in ours.entry_ids}
        path = self._first.path / layout.dictionary_name(language)
        return Coverage.of(str(path), counts, dictionary)

    def remapped_to(self, vocabulary: Vocabulary) -> "DataDirectory":
        """The same text in the ids of another vocabulary, such as a checkpoint's."""
        remapped = copy.copy(self)
        remapped.vocabulary, remapped._tables, remapped._training = vocabulary, {}, None
        for language, theirs, tokenizer in (
            (self.source_lang, vocabulary.source, vocabulary.source_tokenizer),
            (self.target_lang, vocabulary.target, vocabulary.target_tokenizer),
        ):
            has_dictionary = (self._first.path / layout.dictionary_name(language)).exists()
            if not has_dictionary or self._dictionary(language) == theirs:
                continue
            our_model = layout.load_tokenizer(self._first.path, language).sentencepiece_model
            if our_model and tokenizer.sentencepiece_model not in (None, our_model):
                raise self._mismatch("was split by another SentencePiece model than the model's")
            remapped._tables[language] = self._id_table(language, theirs)
        return remapped

    def _id_table(self, language: str, theirs: Dictionary) -> np.ndarray:
        ours = self._dictionary(language)
        table, entries = np.array(theirs.indices(ours.symbols)), ours.entry_ids
        table[list(ours.special_ids)] = theirs.special_ids
        lost = table[entries] == theirs.unk
        counts = np.array(ours.counts, float)[entries]
        if counts[lost].sum() > counts.sum() / 2:
            raise self._mismatch(f"has {language} tokens that are mostly unknown to the model")
        logger.warning(
            "the %s dictionary of the data is not the model's, so ids are translated by symbol: "
            "%d symbols are shared, and %d become <unk>",
            language,
            (~lost).sum(),
            lost.sum(),
        )
        return table

    def _mismatch(self, cause: str) -> InputError:
        remedy = "Check -s and -t, and preprocess the text as the model's training text was."
        return InputError(f"this data {cause}.", remedy, self._first.path)

    def _open(self, location: str, source_lang: str | None, target_lang: str | None) -> _DataFiles:
        path = Path(location)
        if "://" in location:
            from seqtrain.io.cache import local_directory  # fsspec is slow to import

            path = local_directory(location)
        return _DataFiles(path, source_lang, target_lang, raw=self._options.dataset_impl == "raw")

    def _dictionary(self, language: str) -> Dictionary:
        if language not in self._dictionaries:
            self._dictionaries[language] = self._first.dictionary(language)
        return self._dictionaries[language]

    def _require_same_dictionaries(self, files: _DataFiles) -> None:
        for language in files.languages if files.path != self._first.path else ():
            path = files.path / layout.dictionary_name(language)
            if path.exists() and files.dictionary(language) != self._dictionary(language):
                raise InputError(
                    f"this dictionary differs from the one in {self._first.path}.",
                    "Preprocess every directory with the same --srcdict and --tgtdict.",
                    path,
                )

    def _load(self, files: _DataFiles, shards: list[str], limit: int, repeats: int = 1) -> Dataset:
        parts = [self._read(files, shard) for shard in shards]
        if len(parts) == 1 and repeats > 1:
            logger.warning("--upsample-primary has no effect, as there is no %s1", shards[0])
        dataset = parts[0] if len(parts) == 1 else _joined(parts[:1] * repeats + parts[1:])
        if self._options.truncate_source:
            dataset = _truncated(dataset, limit)
        return dataset

    def _read(self, files: _DataFiles, shard: str) -> Dataset:
        source, target = files.languages
        target_dictionary = self._dictionary(target) if files.has_target(shard) else None
        dataset = files.read(shard, self._dictionary(source), target_dictionary)
        targets = None if dataset.target is None else self._remapped(dataset.target, target)
        sources = self._remapped(dataset.source, source)
        return dataclasses.replace(dataset, source=sources, target=targets)

    def _remapped(self, sentences: Sentences, language: str) -> Sentences:
        table = self._tables.get(language)
        return sentences if table is None else RemappedSentences(sentences, table)


def _locations(data: str) -> list[str]:
    """Splits DIR1:DIR2, but not a URL at its scheme or port."""
    if os.path.exists(data):
        return [data]
    return re.findall(r"(?:\w+::)*[\w+]+://[^/:]*(?::\d+)?[^:]*|[^:]+", data) or [data]


def _joined(parts: list[Dataset]) -> Dataset:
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
    return Dataset(
        parts[0].name,
        source,
        JoinedSentences(targets) if targets else None,
        locate,
        references=lambda: References.joined([part.references() for part in parts]),
    )


def _truncated(dataset: Dataset, limit: int) -> Dataset:
    cut = np.flatnonzero(dataset.source.lengths > limit)
    if not len(cut):
        return dataset
    logger.warning(
        "%s: --truncate-source cut %d sources to %d tokens, end marker included (first: %s)",
        dataset.name,
        len(cut),
        limit,
        dataset.locate(cut[0]),
    )
    return dataclasses.replace(dataset, source=TruncatedSentences(dataset.source, limit))
