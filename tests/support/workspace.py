"""A scratch folder in which `preprocess` runs."""

import itertools
from pathlib import Path

from seqtrain.config.data import DataOptions
from seqtrain.data.directory import DataDirectory
from tests.support.commands import seqtrain


class Workspace:
    """Runs preprocess in a scratch folder, from en to de."""

    def __init__(self):
        self._numbers = itertools.count()

    def write(self, name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def paired(self, source, target, prefix="c"):
        for language, side in (("en", source), ("de", target)):
            text = "".join(f"{line}\n" for line in side) if isinstance(side, list) else side
            self.write(f"{prefix}.{language}", text)
        return prefix

    def run(self, train, *flags, status=0, into=None):
        """Returns all that the command printed; `self.last` is the directory."""
        self.last = Path(into or f"bin{next(self._numbers)}")
        words = ["-s", "en", "-t", "de", "--destdir", self.last, *flags]
        training = ["--trainpref", train] if train else []
        outcome = seqtrain("preprocess", *words, *training, status=status)
        assert status == 0 or into or not self.last.exists()
        return outcome.out + outcome.err

    def open(self, data=None, **options):
        return DataDirectory(DataOptions(data=str(data or self.last), **options))

    def pairs(self, subset="train"):
        directory = self.open()
        return self.texts(directory.subset(subset), directory.vocabulary)

    @staticmethod
    def texts(dataset, vocabulary):
        return [
            (
                vocabulary.source_tokenizer.decode(vocabulary.source.decode(dataset.source[i])),
                vocabulary.target_tokenizer.decode(vocabulary.target.decode(dataset.target[i])),
            )
            for i in range(len(dataset))
        ]

    def files(self, *patterns):
        patterns = patterns or ("dict.*", "*.bin", "*.idx")
        return {p.name: p.read_bytes() for pattern in patterns for p in self.last.glob(pattern)}
