"""The facts about its training text that a model keeps, for decoding and for its model card."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from seqtrain.config.model import PositionLimits
from seqtrain.config.multilingual import Direction
from seqtrain.config.search import TOKENS_PER_SOURCE_TOKEN
from seqtrain.data.dataset import Dataset
from seqtrain.data.plain_text import sampled_pairs
from seqtrain.data.sentence_splitting import split_sentences
from seqtrain.text.kept import kept_by
from seqtrain.text.vocabulary import Vocabulary

SAMPLED_PAIRS = 5000
_SPLIT_SOURCES = 1000
_MOST = 0.5
MARIAN_CODE = re.compile(r">>\S*<< ?")


@dataclass(frozen=True)
class TextProfile:
    """A fact is None if it is unknown, as for a published model or an older checkpoint."""

    multi_sentence_share: float | None = None
    """The share of the sources that hold several sentences."""
    longest_target: int | None = None
    """The most tokens in a target."""
    target_excess: int | None = None
    """The most tokens by which a target exceeds TOKENS_PER_SOURCE_TOKEN times its source."""
    has_marian_codes: bool | None = None
    """Whether the text of some sources starts with a code such as >>de<<."""
    pairs: int | None = None
    """The number of pairs that the latest epoch drew from, in all directions."""
    kept: list[str] | None = None
    """What the targets keep of their sources, in the words of `text/kept.py`."""

    @classmethod
    def of(cls, dataset: Dataset, vocabulary: Vocabulary, limits: PositionLimits) -> "TextProfile":
        """Take the lengths from all pairs, and the other facts from an evenly spaced sample."""
        sample = sampled_pairs(dataset, vocabulary, SAMPLED_PAIRS)
        lines = [source for source, _ in sample[:: len(sample) // _SPLIT_SOURCES + 1]]
        language = vocabulary.default_direction[0]
        several = sum(len(split_sentences(line, language)) > 1 for line in lines)
        sources, targets = usable_lengths(dataset, vocabulary, limits)
        return cls(
            several / max(len(lines), 1),
            int(targets.max(initial=0)),
            int((targets - TOKENS_PER_SOURCE_TOKEN * sources).max(initial=0)),
            any(map(MARIAN_CODE.match, lines)),
            len(dataset),
            sorted(kept_by(sample)),
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "TextProfile":
        return cls(**{field.name: state.get(field.name) for field in fields(cls)})

    def needs_splitting(self, direction: Direction | None = None) -> bool:
        """Whether the model must be given one sentence at a time, so that it drops none.

        It need not if most of its sources held several. Where that is unknown, a model is taken to
        translate sentences, unless it writes the language that it reads, as a summariser does.
        """
        if self.multi_sentence_share is not None:
            return self.multi_sentence_share <= _MOST
        return direction is None or direction[0] != direction[1]


OF_DOCUMENTS = TextProfile(multi_sentence_share=1.0)
"""The profile of a published model that reads whole documents."""


def usable_lengths(
    dataset: Dataset, vocabulary: Vocabulary, limits: PositionLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the pairs that fit the model, as the search's limit counts them.

    A source includes its markers. A target includes its forced tokens, but not its end marker.
    """
    assert dataset.target is not None
    sources, targets = dataset.source.lengths, dataset.target.lengths
    fits = (sources <= limits.max_source_positions) & (targets <= limits.max_target_positions)
    return sources[fits], targets[fits] - 1 + len(vocabulary.in_default_direction().forced_ids)
