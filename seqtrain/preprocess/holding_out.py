"""Chooses the pairs that --valid-size and --test-size hold out."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from seqtrain.config.preprocess import PreprocessSettings
from seqtrain.data.draws import scrambled
from seqtrain.errors import InputError
from seqtrain.preprocess.leaks import plain_pair
from seqtrain.preprocess.subsets import PairInputs, Subset
from seqtrain.text.tokenizer import Tokenizer

_SMALLER_SIZES = "Lower --valid-size and --test-size."


def hold_out(
    pair: PairInputs, training: Subset, tokenizers: Sequence[Tokenizer]
) -> dict[str, np.ndarray]:
    """Mark ([N] bool) the pairs of each held-out subset. `tokenizers` measure their lengths."""
    settings, corpus = pair.settings, training.corpus
    valid_size = settings.valid_size
    if valid_size and settings.valid_share < 1:
        real_pairs = np.count_nonzero(_is_in_first_corpus(pair, training))
        valid_size = min(valid_size, math.ceil(settings.valid_share * real_pairs))
    total = valid_size + settings.test_size
    if not total:
        return {}
    if total >= len(corpus):
        problem = f"holding out {total:,} of its {len(corpus):,} pairs leaves none to train on."
        raise InputError(problem, _SMALLER_SIZES, corpus.files[0])
    if settings.old_text_rules:
        valid, test = np.split(_drawn_by_line(training, total, settings), [valid_size])
    else:
        drawn = list(islice(_usable_pairs(pair, training, tokenizers, total), total))
        if len(drawn) < total:
            raise InputError(
                f"{total:,} pairs are to be held out of the first corpus, but it has only "
                f"{len(drawn):,} different ones that are aligned and within the length limits.",
                f"{_SMALLER_SIZES} Or name a larger corpus of real translations first.",
                corpus.files[0],
            )
        # The test set goes first, so that it does not depend on --valid-size.
        test, valid = np.split(np.array(drawn), [settings.test_size])
    parts = {"valid": valid, "test": test}
    return {name: corpus.marks(part) for name, part in parts.items() if len(part)}


def fits(texts: Sequence[str], tokenizers: Sequence[Tokenizer], limits: Sequence[int]) -> bool:
    sides = zip(texts, tokenizers, limits, strict=False)
    return all(len(tokenizer.encode(text)) <= limit for text, tokenizer, limit in sides)


def _usable_pairs(
    pair: PairInputs, training: Subset, tokenizers: Sequence[Tokenizer], wanted: int
) -> Iterator[int]:
    """Yield the indices of different pairs that fit the length limits, the best one first."""
    order, seen = _ranked(pair, training), set()
    start, end = 0, 2 * wanted
    while len(indices := order[start:end]):
        texts = training.corpus.select(training.corpus.marks(indices)).pairs()
        by_index = dict(zip(np.sort(indices).tolist(), texts, strict=True))
        for index in indices.tolist():
            forms = plain_pair(by_index[index])
            if forms not in seen and fits(by_index[index], tokenizers, pair.settings.length_limits):
                seen.add(forms)
                yield index
        start, end = end, 4 * end


def _ranked(pair: PairInputs, training: Subset) -> np.ndarray:
    """Order the first corpus's pairs by a hash of their text, which no other line can change.

    Later corpora are often synthetic. Pairs with a problem or a repeated sentence come last.
    """
    usable = _is_in_first_corpus(pair, training) & ~training.marked("blank", "shifted")
    corpus, side = training.corpus.select(usable), _shared_side(pair.settings)
    lines = chain.from_iterable(block[side] for block in corpus.encoded_blocks())
    checksums = np.fromiter(map(zlib.crc32, lines), np.uint64)  # Similar lines have related ones.
    ranks = scrambled(checksums, np.uint64(pair.settings.seed % 2**64))
    hashes = corpus.measures["hash"].T[: corpus.side_count]
    recurs = np.logical_or.reduce(list(map(_recurs, hashes)))
    unfit = 2 * training.marked("copied", "ratio")[usable] + recurs
    return np.flatnonzero(usable)[np.lexsort([ranks, unfit])]


def _is_in_first_corpus(pair: PairInputs, training: Subset) -> np.ndarray:
    return training.corpus.measures["file"] < next(filter(None, pair.corpora))


def _recurs(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def _shared_side(settings: PreprocessSettings) -> int:
    """Return the side whose language most directions have, so that they hold out the same text."""
    uses, languages = Counter(chain(*settings.directions)), list(map(str, settings.languages))
    return languages.index(max(sorted(languages), key=uses.__getitem__))


def _drawn_by_line(training: Subset, total: int, settings: PreprocessSettings) -> np.ndarray:
    """Draw pairs as the old rules did. Stopped runs depend on every detail of this."""
    # RandomState's stream is the same in every numpy version.
    random = np.random.RandomState(settings.seed % 2**32)
    order = random.permutation(len(training.corpus))
    sources = training.corpus.measures["hash"][:, 0]
    unfit = 2 * training.marked(*training.found) + _recurs(sources)
    return random.permutation(order[np.argsort(unfit[order], kind="stable")[:total]])
