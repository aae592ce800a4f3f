"""Finds and reads the files of one direction in one local data directory."""

from collections.abc import Set
from functools import cache
from pathlib import Path

import numpy as np

from seqtrain.config.multilingual import Direction
from seqtrain.data import layout
from seqtrain.data.dataset import Dataset, InMemorySentences, Sentences
from seqtrain.data.indexed import data_path, index_path, read_indexed
from seqtrain.data.layout import Origins
from seqtrain.data.references import References
from seqtrain.errors import InputError
from seqtrain.io.text import read_lines
from seqtrain.text.coverage import Coverage
from seqtrain.text.dictionary import Dictionary


class PairFiles:
    def __init__(self, path: Path, names: Set[str], direction: Direction, *, raw: bool) -> None:
        """`names` lists the directory. With `raw`, its files are tokenized text."""
        self.path, self.languages, self._names, self._raw = path, direction, names, raw

    def has(self, split: str) -> bool:
        return self._direction(split) is not None

    def shards(self, split: str) -> list[str]:
        """List `split`, split1, split2 and so on, up to the first that is missing."""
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
                "Align the two texts line by line and preprocess them again.",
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
        """Return each corpus's number of pairs, if `preprocess` joined several into this subset."""
        name = layout.corpora_name(split, *(self._direction(split) or self.languages))
        return layout.read_json(self.path / name, "sizes", list) if name in self._names else []

    def lines(self, split: str, language: str) -> list[str]:
        return list(read_lines(self._stem(split, language)))

    def coverage(self, split: str, language: str) -> Coverage | None:
        """Return the coverage that `preprocess` stored for a dictionary that it was given."""
        name = layout.coverage_name(split, *(self._direction(split) or self.languages), language)
        return layout.load_coverage(self.path / name) if name in self._names else None

    def _exists(self, stem: str) -> bool:
        return (stem if self._raw else index_path(Path(stem)).name) in self._names

    def _direction(self, split: str) -> tuple[str, str] | None:
        """Return the order of the languages in this split's file names, if it has files."""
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


def list_directory(path: Path) -> frozenset[str]:
    try:
        return frozenset(entry.name for entry in path.iterdir())
    except OSError as error:
        problem = f"this is not a data directory: {error.strerror}."
        raise InputError(problem, "`seqtrain preprocess` makes one.", path) from None


def find_direction(
    path: Path, names: Set[str], source: str | None, target: str | None
) -> Direction:
    """Return the direction. A language that is None is taken from the file names."""
    if source and target:
        return source, target
    pairs = layout.language_pairs(names)
    fitting = [p for p in pairs if source in (None, p[0]) and target in (None, p[1])]
    fitting = fitting or [(b, a) for a, b in pairs if b == source or a == target]
    if len(fitting) == 1:
        return fitting[0]
    if not pairs:
        remedy = "Turn text into a data directory with `seqtrain preprocess`."
        raise InputError("there is no binarised data here.", remedy, path)
    listed = ", ".join("-".join(pair) for pair in pairs)
    problem = f"the languages are not clear; this directory holds {listed}."
    raise InputError(problem, "Name them with -s and -t.", path)
