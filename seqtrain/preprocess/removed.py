"""Writes removed.tsv, which lists the pairs that were left out."""

import re
from collections.abc import Mapping
from typing import TextIO

import numpy as np

from seqtrain.corpus.rows import one_line
from seqtrain.preprocess.corpus import Corpus

# A spreadsheet takes such a cell for a formula, or for a quoted field that may hold one.
_NOT_TEXT = re.compile(r"""[\s\x00-\x1f\ufeff]*[-=+@"\uff1d\uff0b\uff0d\uff20]""")


class RemovedPairs:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._write("reason", "file", "line", "source", "target")

    def add_malformed(self, path: str, line: int, text: str) -> None:
        self._write("malformed", path, str(line), text, "")

    def add(self, corpus: Corpus, problems: Mapping[str, np.ndarray]) -> None:
        marked = np.logical_or.reduce([np.zeros(len(corpus), bool), *problems.values()])
        for index, texts in zip(np.flatnonzero(marked), corpus.select(marked).pairs(), strict=True):
            reasons = ",".join(kind for kind in problems if problems[kind][index])
            path, line = corpus.place(index)
            self._write(reasons, path, str(line), texts[0], texts[1] if len(texts) > 1 else "")

    def _write(self, *fields: str) -> None:
        cells = (one_line(text).replace("\t", " ") for text in fields)
        self._file.write("\t".join(f"'{c}" if _NOT_TEXT.match(c) else c for c in cells) + "\n")
