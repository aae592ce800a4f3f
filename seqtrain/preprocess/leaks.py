"""Finds the training pairs that give away a validation or test pair."""

from collections.abc import Sequence

import numpy as np

from seqtrain.preprocess.corpus import Corpus
from seqtrain.preprocess.spelling import plain_form

_SENTENCE_BYTES = 16
"""A shorter plain form is a word or a stock phrase, which recurs with other translations."""


class Unseen:
    """The text that a model must not train on, in any spelling and in either direction."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        sums = [c.measures["letters"][:, : c.side_count].ravel() for c in corpora]
        self._sums = np.unique(np.concatenate([np.zeros(0, np.uint32), *sums]))
        pairs = (pair for corpus in corpora for pair in corpus.pairs())
        self._pairs = {forms for pair in pairs if any(forms := plain_pair(pair))}
        self._sentences = {
            form for pair in self._pairs for form in pair if len(form.encode()) >= _SENTENCE_BYTES
        }

    def found_in(self, corpus: Corpus) -> np.ndarray:
        """Mark the pairs ([N] bool) that repeat one of these, or share a sentence with one."""
        sums = corpus.measures["letters"][:, : corpus.side_count]
        marked = np.asarray(np.isin(sums, self._sums).any(axis=1))
        marked[marked.copy()] = [
            forms in self._pairs or not self._sentences.isdisjoint(forms)
            for forms in map(plain_pair, corpus.select(marked).pairs())
        ]
        return marked


def plain_pair(pair: Sequence[str]) -> tuple[str, ...]:
    """Return what all spellings of a pair share, in both directions."""
    return tuple(sorted(map(plain_form, pair)))
