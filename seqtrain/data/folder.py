"""One folder of binarised data, read in one direction."""

from functools import cache
from pathlib import Path

from seqtrain.data import layout
from seqtrain.data.dictionary import Dictionary
from seqtrain.data.indexed import data_path, index_path, read_indexed
from seqtrain.data.origins import Origins
from seqtrain.data.sentences import InMemorySentences, Pairs, Sentences
from seqtrain.errors import InputError
from seqtrain.text.lines import read_lines


class Folder:
    def __init__(self, path: Path, source_lang: str | None, target_lang: str | None, raw: bool):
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

    def read(self, split: str, source: Dictionary, target: Dictionary | None) -> Pairs:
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
        return Pairs(split, sources, targets, lambda index: origins().locate(index))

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
