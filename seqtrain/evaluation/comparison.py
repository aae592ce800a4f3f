"""Scores and compares the translations of one test set.

Each sentence is scored once. The corpus's scores, their intervals, the scores by length and the
order of the sentences all come from those statistics.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from seqtrain.config.evaluate import EvaluateSettings
from seqtrain.decode.scoring import Scorer
from seqtrain.decode.significance import Estimate, paired_bootstrap
from seqtrain.evaluation.texts import Pair, ParallelText
from seqtrain.text.faults import FAULTS, confirmed_faults

_LENGTHS = (0, 10, 20, 30, 50)
"""The shortest reference of each group, in BLEU's tokens."""

_Statistics = Mapping[str, np.ndarray]
"""Each metric's [sentences, statistics] array."""


@dataclass(frozen=True)
class Output:
    """One model's translation of a sentence."""

    text: str
    chrf: float
    faults: list[str]


@dataclass(frozen=True)
class Sentence:
    file: str
    line: int
    source: str
    reference: str
    outputs: list[Output]
    """The translations, in the order of the models."""


@dataclass(frozen=True)
class LengthGroup:
    tokens: str
    sentences: int
    scores: dict[str, float]


@dataclass(frozen=True)
class ModelResult:
    model: str
    scores: dict[str, Estimate]
    faults: dict[str, int]
    """The number of sentences with each fault."""
    by_length: list[LengthGroup]
    worst: list[Sentence]
    faulty: dict[str, list[Sentence]]
    """The first sentences with each fault."""
    gains: list[Sentence]
    """The sentences whose chrF is furthest above the baseline's."""
    losses: list[Sentence]


@dataclass(frozen=True)
class Comparison:
    text: str
    direction: str
    sentences: int
    copy_scores: dict[str, float]
    """The scores that the source gets if it is copied untranslated."""
    models: list[ModelResult]


def compare(
    text: ParallelText,
    pairs: Sequence[Pair],
    translations: Sequence[Sequence[str]],
    scorer: Scorer,
    settings: EvaluateSettings,
) -> Comparison:
    """`translations` has the lines of each model of --path."""
    references = [[pair.reference for pair in pairs]]
    *statistics, of_copy = (
        {name: metric.statistics(lines, references) for name, metric in scorer.metrics.items()}
        for lines in [*translations, [pair.source for pair in pairs]]
    )
    estimates = {
        name: paired_bootstrap(metric, [each[name] for each in statistics], settings.resamples)
        for name, metric in scorer.metrics.items()
    }
    sentences = _sentences(pairs, translations, statistics, scorer)
    lengths = np.array([scorer.metrics["bleu"].result(row).ref_len for row in of_copy["bleu"]])
    models = []
    for index, model in enumerate(settings.path):
        faulty = {
            name: [s for s in sentences if name in s.outputs[index].faults] for name in FAULTS
        }
        chrf = [sentence.outputs[index].chrf for sentence in sentences]
        gains = [own - s.outputs[0].chrf for own, s in zip(chrf, sentences, strict=True)]
        result = ModelResult(
            model,
            scores={name: by_model[index] for name, by_model in estimates.items()},
            faults={name: len(found) for name, found in faulty.items()},
            by_length=_by_length(statistics[index], lengths, scorer),
            worst=_largest(sentences, (100 - own for own in chrf), settings.worst),
            faulty={name: found[: settings.worst] for name, found in faulty.items() if found},
            gains=_largest(sentences, gains, settings.worst),
            losses=_largest(sentences, (-gain for gain in gains), settings.worst),
        )
        models.append(result)
    copy_scores = _scores(of_copy, scorer)
    return Comparison(text.name, "-".join(text.direction), len(pairs), copy_scores, models)


def _sentences(
    pairs: Sequence[Pair],
    translations: Sequence[Sequence[str]],
    statistics: Sequence[_Statistics],
    scorer: Scorer,
) -> list[Sentence]:
    """Judge each sentence, unless its reference is blank and so says nothing about it."""

    def output(pair: Pair, translation: str, row: np.ndarray) -> Output:
        faults = confirmed_faults(pair.source, translation, pair.reference)
        return Output(translation, scorer.metrics["chrf"].result(row).score, faults)

    by_model = list(zip(translations, (each["chrf"] for each in statistics), strict=True))
    return [
        Sentence(*pair, [output(pair, lines[index], rows[index]) for lines, rows in by_model])
        for index, pair in enumerate(pairs)
        if pair.reference.strip()
    ]


def _largest(sentences: Sequence[Sentence], sizes: Iterable[float], count: int) -> list[Sentence]:
    """Return the sentences with the largest sizes above 0."""
    sized = (item for item in zip(sizes, sentences, strict=True) if item[0] > 0)
    return [sentence for _, sentence in heapq.nlargest(count, sized, key=lambda item: item[0])]


def _by_length(statistics: _Statistics, lengths: np.ndarray, scorer: Scorer) -> list[LengthGroup]:
    groups = []
    for start, end in pairwise([*_LENGTHS, np.inf]):
        chosen = (start <= lengths) & (lengths < end)
        if chosen.any():
            label = f"{start} or more" if end == np.inf else f"{start} to {end - 1}"
            scores = _scores({name: rows[chosen] for name, rows in statistics.items()}, scorer)
            groups.append(LengthGroup(label, int(chosen.sum()), scores))
    return groups


def _scores(statistics: _Statistics, scorer: Scorer) -> dict[str, float]:
    return {
        name: metric.result(statistics[name].sum(0)).score
        for name, metric in scorer.metrics.items()
    }
