"""Fits the length settings of a search to the text that a model is trained or validated on."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqtrain.config.conditions import flag_of
from seqtrain.config.search import LENGTH_LIMIT, SearchOptions, search_from_json
from seqtrain.data.dataset import Dataset, Sentences

logger = logging.getLogger(__name__)

_SAMPLED_TARGETS = 1000
# A good translation may be this much longer than its reference.
_SPARE_FACTOR, _SPARE_TOKENS = 1.2, 5
_SLOPES = np.arange(0, 8.25, 0.25)


def with_limit_above(
    search: SearchOptions, sources: np.ndarray, targets: np.ndarray
) -> SearchOptions:
    """Set the limit that is lowest on average, among those that leave room for every target."""
    if not len(sources):
        return search
    needed = _SPARE_FACTOR * targets + _SPARE_TOKENS
    limits = [
        (float(a), max(math.ceil((needed - a * sources).max()), search.min_len, _SPARE_TOKENS))
        for a in _SLOPES
    ]
    mean_source = sources.mean()
    a, b = min(limits, key=lambda limit: limit[0] * mean_source + limit[1])
    return replace(search, max_len_a=a, max_len_b=b)


def without_contradicted(
    defaults: Mapping[str, Any], datasets: Sequence[Dataset], forced_tokens: int
) -> dict[str, Any]:
    """Drop those of a base model's --search-defaults that forbid one of its new targets."""
    search = search_from_json(defaults, "--search-defaults")
    dropped: set[str] = set()
    for dataset in datasets:
        if dataset.target is None:
            continue
        lengths = dataset.target.lengths - 1
        limits = search.max_len_a * dataset.source.lengths + search.max_len_b
        if (lengths + forced_tokens > limits).any():
            dropped |= LENGTH_LIMIT
        if search.min_len > 1 and (lengths < search.min_len).any():
            dropped |= {"min_len", "lenpen"}  # The penalty was chosen for those long outputs too.
        if search.no_repeat_ngram_size and _repeats(dataset.target, search.no_repeat_ngram_size):
            dropped.add("no_repeat_ngram_size")
    if names := sorted(dropped & search.given):
        flags = " ".join(f"{flag_of(name)} {getattr(search, name)}" for name in names)
        logger.info(f"the training text does not fit the model's {flags}, so the run drops that")
    return {key: value for key, value in defaults.items() if key.replace("-", "_") not in dropped}


def _repeats(targets: Sentences, size: int) -> bool:
    """Whether an n-gram occurs twice in one of an evenly spaced sample of the targets."""
    for index in range(0, len(targets), len(targets) // _SAMPLED_TARGETS + 1):
        ids = targets[index].tolist()
        ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        if len(set(ngrams)) < len(ngrams):
            return True
    return False
