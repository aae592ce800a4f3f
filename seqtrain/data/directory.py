"""The data that a command is given: its vocabulary, and its subsets as datasets."""

import copy
import logging
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from seqtrain.config.data import DataOptions
from seqtrain.config.multilingual import Direction
from seqtrain.config.train import ValidSubsetOptions
from seqtrain.data import layout
from seqtrain.data.dataset import (
    Dataset,
    InMemorySentences,
    MarkedSentences,
    RemappedSentences,
    Sentences,
    TruncatedSentences,
)
from seqtrain.data.indexed import data_path, index_path, read_indexed
from seqtrain.data.layout import Origins
from seqtrain.data.references import References
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.text.coverage import Coverage
from seqtrain.text.dictionary import Dictionary
from seqtrain.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SOURCE, _TARGET = 0, 1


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

    def in_direction(self, languages: Direction) -> "_DataFiles":
        other = copy.copy(self)
        other.languages = languages
        return other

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

    def dictionary_path(self, language: str) -> Path:
        path = self.path / layout.dictionary_name(language)
        if path.name not in self._names:
            present = ", ".join(sorted(n for n in self._names if n.startswith("dict."))) or "none"
            remedy = f"Check -s and -t, or copy it here. The dictionaries here: {present}."
            raise InputError("there is no such dictionary.", remedy, path)
        return path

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

    def corpus_sizes(self, split: str) -> list[int]:
        """Where `preprocess` joined several corpora to make this subset, the pairs of each."""
        name = layout.corpora_name(split, *(self._direction(split) or self.languages))
        return layout.read_json(self.path / name, "sizes", list) if name in self._names else []

    def lines(self, split: str, language: str) -> list[str]:
        return list(read_lines(self._stem(split, language)))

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
    """One direction of the data; `each_direction` gives the others of --lang-pairs.

    Of DIR1:DIR2:..., the first holds the dictionaries and all subsets but the training one.
    """

    def __init__(self, options: DataOptions) -> None:
        if not options.data:
            raise InputError(
                "no data directory was given.",
                "Name one that `seqtrain preprocess` made as the first argument.",
            )
        self._options, self._locations = options, _locations(options.data)
        asked = options.source_lang, options.target_lang
        self._directions = [
            pair
            for pair in options.directions
            if asked[0] in (None, pair[0]) and asked[1] in (None, pair[1])
        ]
        self._opened: dict[str, _DataFiles] = {}
        self._first = self._open(self._locations[0], *next(iter(self._directions), asked))
        self.source_lang, self.target_lang = self._first.languages
        self._dictionaries: dict[Path | bytes, Dictionary] = {}
        self._tables: list[np.ndarray | None] = [None, None]
        """For sources and for targets, the model's id for each of the data's."""
        self._training: tuple[object, Dataset] | None = None
        self._model: Vocabulary | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.source_lang,
            self.target_lang,
            self._dictionary(_SOURCE),
            self._dictionary(_TARGET),
            layout.load_tokenizer(self._first.path, self.source_lang),
            layout.load_tokenizer(self._first.path, self.target_lang),
        )

    @property
    def direction(self) -> Direction:
        return self.source_lang, self.target_lang

    def each_direction(self) -> list["DataDirectory"]:
        """Those of --lang-pairs that -s and -t allow, or else the only one."""
        if len(self._directions) > 1:
            # Each file that is mapped into memory stays open.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with suppress(ValueError):  # macOS reports no hard limit, and refuses that
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return [self, *map(self._in_direction, self._directions[1:])]

    def _in_direction(self, direction: Direction) -> "DataDirectory":
        if languages := self.vocabulary.languages:
            languages.require_known(*direction)
        vocabulary, other = self.vocabulary.in_direction(*direction), copy.copy(self)
        other.source_lang, other.target_lang = direction
        other._first, other._training = self._first.in_direction(direction), None
        other.vocabulary, other._model = vocabulary, self._model and vocabulary
        for side in (_SOURCE, _TARGET):
            if other._dictionary(side) != self._dictionary(side):
                raise InputError(
                    f"this dictionary differs from {self._dictionary_path(side).name}, but a "
                    "model has one for all its sources and one for all its targets.",
                    "Preprocess all pairs at once with --lang-pairs, or each with the same "
                    "--srcdict and --tgtdict.",
                    other._dictionary_path(side),
                )
        return other

    def has_shards(self, name: str) -> bool:
        return self._first.has(layout.numbered(name, 1))

    def subset(self, name: str, max_source_positions: int, *, combine: bool = False) -> Dataset:
        """With `combine`, NAME1, NAME2, ... follow NAME."""
        shards = self._first.shards(name) if combine else [name]
        dataset = Dataset.joined([self._read(self._first, shard) for shard in shards])
        return self.as_model_reads(dataset, max_source_positions, self._options.source_tag)

    def raw_lines(self, subset: str, language: str) -> list[str]:
        """One side's tokenized text, under --dataset-impl raw."""
        return self._first.lines(subset, language)

    def training(self, subset: str, epoch: int, max_source_positions: int) -> Dataset:
        """The pairs of an epoch (from 1); the same object for as long as they are the same."""
        locations = self.training_locations(subset)
        location = locations[(epoch - 1) % len(locations)]
        key = (location, subset, max_source_positions)
        if self._training is None or self._training[0] != key:
            repeats = max(1, self._options.upsample_primary)
            parts = self._parts(location, subset, split=repeats > 1)
            if len(parts) == 1 and repeats > 1:
                logger.warning("--upsample-primary has no effect, as there is no %s1", subset)
            dataset = Dataset.joined(parts[:1] * repeats + parts[1:] if parts[1:] else parts)
            self._training = key, self.as_model_reads(dataset, max_source_positions)
        return self._training[1]

    def training_locations(self, subset: str) -> list[str]:
        """The directories that epochs take in turn. One of several directions may skip some."""
        if not self._options.lang_pairs:
            return self._locations
        holding = [place for place in self._locations if self._files(place).has(subset)]
        return holding or self._locations[:1]

    def corpora(self, subset: str) -> list[Dataset | None]:
        """Each training corpus of each directory; None where a directory lacks this direction."""
        holding = self.training_locations(subset)
        return [
            part
            for location in self._locations
            for part in (
                self._parts(location, subset, split=True) if location in holding else [None]
            )
        ]

    def as_model_reads(self, dataset: Dataset, limit: int, tag: str | None = None) -> Dataset:
        """Cut as --truncate-source asks, and with the model's language tokens and `tag`."""
        model = self._model
        prefix, suffix = (model.source_prefix(tag), model.source_suffix) if model else ((), ())
        if self._options.truncate_source:
            dataset = _truncated(dataset, max(1, limit - len(prefix) - len(suffix[1:])))
        if model is None:
            return dataset
        if prefix or suffix != (model.source.eos,):
            dataset = replace(dataset, source=MarkedSentences(dataset.source, prefix, suffix))
        if model.languages is not None and model.languages.placement.decoder_start:
            start = np.array(model.decoder_start, np.int32)
            dataset = replace(
                dataset, decoder_start=np.broadcast_to(start, (len(dataset), len(start)))
            )
        return dataset

    def validation_subsets(
        self, options: ValidSubsetOptions, max_source_positions: int
    ) -> list[Dataset]:
        """The subsets of --valid-subset A,B. Under --lang-pairs, each direction of each."""
        names = options.valid_subset.split(",")
        if not self._options.lang_pairs:
            return [self._validation(name, options, max_source_positions) for name in names]
        directions, datasets = self.each_direction(), []
        for name in names:
            holding = [each for each in directions if each._first.has(name)] or [self]
            if self._model and (lacking := [d for d in directions if d not in holding]):
                listed = ", ".join("-".join(each.direction) for each in lacking)
                logger.warning(f"there is no subset {name} for {listed}")
            parts = [each._validation(name, options, max_source_positions) for each in holding]
            whole = Dataset.joined(parts)
            datasets += [
                replace(
                    part,
                    name=f"{name}.{'-'.join(each.direction)}",
                    direction=each.direction,
                    drawn_from=whole,
                )
                for each, part in zip(holding, parts, strict=True)
            ]
        return datasets

    def _validation(self, name: str, options: ValidSubsetOptions, limit: int) -> Dataset:
        """A valid1 that would go unused is refused."""
        names, combine = options.valid_subset.split(","), options.combine_valid_subsets
        unused = [shard for shard in self._first.shards("valid")[1:] if shard not in names]
        if unused and "valid" in names and not (combine or options.ignore_unused_valid_subsets):
            raise InputError(
                f"the subset {', '.join(unused)} would not be used.",
                "List it in --valid-subset, or add --combine-val or --ignore-unused-valid-subsets.",
                self._first.path,
            )
        return self.subset(name, limit, combine=combine)

    def fingerprint(self, subset: str) -> str:
        """A part for each directory, between colons. A later one that cannot be read has none."""
        parts = [self._fingerprint(self._locations[0], subset)]
        for location in self._locations[1:]:
            try:
                parts.append(self._fingerprint(location, subset))
            except InputError as error:  # it may yet be written, while earlier epochs train
                logger.warning("%s must be ready by its epoch: %s", location, error.problem)
                parts.append("")
        return ":".join(parts)

    def _fingerprint(self, location: str, subset: str) -> str:
        files = self._files(location)
        shards = [self._read(files, shard) for shard in files.shards(subset)]
        has_several = len(shards) > 1 or files.corpus_sizes(subset)
        repeats = max(1, self._options.upsample_primary) if has_several else 1
        return Dataset.joined(shards).fingerprint(prefix=f"{len(self._locations)} {repeats}")

    def coverage(self, subset: str, model: Vocabulary) -> Iterator[tuple[str, Coverage]]:
        """How well a model spells each language of the training text, if the files can tell."""
        for side, dictionary in enumerate((model.source, model.target)):
            language, ours = self.direction[side], self._dictionary(side)
            if not dictionary.extends(ours.with_special_ids_of(dictionary)):
                counts = {ours.symbols[index]: ours.counts[index] for index in ours.entry_ids}
                yield language, Coverage.of(str(self._dictionary_path(side)), counts, dictionary)
            elif noted := self._first.coverage(subset, language):
                yield language, noted

    def remapped_to(self, vocabulary: Vocabulary) -> "DataDirectory":
        """The same text as a model reads it: in its ids, and with its language tokens."""
        if vocabulary.languages is not None:
            vocabulary.languages.require_known(*self.direction)
            vocabulary = vocabulary.in_direction(*self.direction)
        remapped = copy.copy(self)
        remapped.vocabulary = remapped._model = vocabulary
        remapped._tables, remapped._training = [None, None], None
        for side, theirs, tokenizer in (
            (_SOURCE, vocabulary.source, vocabulary.source_tokenizer),
            (_TARGET, vocabulary.target, vocabulary.target_tokenizer),
        ):
            language = self.direction[side]
            own_path = self._first.path / layout.dictionary_name(language)
            has_dictionary = self._given_dictionary(side) or own_path.exists()
            if not has_dictionary or theirs.extends(self._dictionary(side)):
                continue
            our_model = layout.load_tokenizer(self._first.path, language).sentencepiece_model
            if our_model and tokenizer.sentencepiece_model not in (None, our_model):
                raise self._mismatch("was split by another SentencePiece model than the model's")
            remapped._tables[side] = self._id_table(side, theirs)
        return remapped

    def _id_table(self, side: int, theirs: Dictionary) -> np.ndarray:
        language, ours = self.direction[side], self._dictionary(side)
        table, entries = np.array(theirs.indices(ours.symbols)), ours.entry_ids
        table[list(ours.special_ids)] = theirs.special_ids
        if theirs.extends(ours.with_special_ids_of(theirs)):
            return table  # the same dictionary, but for its special ids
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

    def _files(self, location: str) -> _DataFiles:
        if location == self._locations[0]:
            return self._first
        if not self._options.lang_pairs:  # listed anew, as it may have been written since
            return self._open(location, *self.direction)
        if location not in self._opened:
            self._opened[location] = self._open(location, *self.direction)
        return self._opened[location].in_direction(self.direction)

    def _given_dictionary(self, side: int) -> str | None:
        options = self._options
        return options.fixed_dictionary or (options.source_dict, options.target_dict)[side]

    def _dictionary_path(self, side: int) -> Path:
        given = self._given_dictionary(side)
        return Path(given) if given else self._first.dictionary_path(self.direction[side])

    def _dictionary(self, side: int) -> Dictionary:
        if (path := self._dictionary_path(side)) not in self._dictionaries:
            self._dictionaries[path] = self._dictionary_at(path)
        return self._dictionaries[path]

    def _dictionary_at(self, path: Path) -> Dictionary:
        """Many languages have copies of one file, which is parsed once."""
        content = path.read_bytes() if path.is_file() else path
        if content not in self._dictionaries:
            self._dictionaries[content] = Dictionary.load(path)
        return self._dictionaries[content]

    def _require_same_dictionaries(self, files: _DataFiles) -> None:
        for side, language in enumerate(files.languages if files.path != self._first.path else ()):
            path = files.path / layout.dictionary_name(language)
            if path.exists() and self._dictionary_at(path) != self._dictionary(side):
                raise InputError(
                    f"this dictionary differs from the one in {self._first.path}.",
                    "Preprocess every directory with the same --srcdict and --tgtdict.",
                    path,
                )

    def _parts(self, location: str, subset: str, *, split: bool) -> list[Dataset]:
        """A directory's shards. `split` takes apart the corpora that `preprocess` joined."""
        files = self._files(location)
        parts: list[Dataset] = []
        self._require_same_dictionaries(files)
        for shard in files.shards(subset):
            dataset, sizes = self._read(files, shard), files.corpus_sizes(shard) if split else []
            if sizes and sum(sizes) == len(dataset):
                ranges = np.split(np.arange(len(dataset)), np.cumsum(sizes)[:-1])
                parts += map(dataset.select, ranges)
            else:
                parts.append(dataset)
        return parts

    def _read(self, files: _DataFiles, shard: str) -> Dataset:
        target_dictionary = self._dictionary(_TARGET) if files.has_target(shard) else None
        dataset = files.read(shard, self._dictionary(_SOURCE), target_dictionary)
        targets = None if dataset.target is None else self._remapped(dataset.target, _TARGET)
        return replace(dataset, source=self._remapped(dataset.source, _SOURCE), target=targets)

    def _remapped(self, sentences: Sentences, side: int) -> Sentences:
        table = self._tables[side]
        return sentences if table is None else RemappedSentences(sentences, table)


def _locations(data: str) -> list[str]:
    """Splits DIR1:DIR2, but not a URL at its scheme or port."""
    if os.path.exists(data):
        return [data]
    return re.findall(r"(?:\w+::)*[\w+]+://[^/:]*(?::\d+)?[^:]*|[^:]+", data) or [data]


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
    return replace(dataset, source=TruncatedSentences(dataset.source, limit))
