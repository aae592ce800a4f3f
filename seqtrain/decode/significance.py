"""Confidence intervals and p-values by paired bootstrap resampling, drawn as in sacreBLEU."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sacrebleu.significance import estimate_ci

from seqtrain.decode.scoring import CorpusMetric, CorpusScore

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Estimate:
    """A system's score, and how it compares with the baseline's."""

    score: CorpusScore
    ci95: float
    """Half the width of the 95% confidence interval."""
    gain: float
    """The score minus the baseline's."""
    p_value: float | None
    """This is None for the baseline."""

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL

    @property
    def difference(self) -> str:
        return f"{self.gain:+.2f}, p = {self.p_value:.4f}"


def paired_bootstrap(
    metric: CorpusMetric, statistics: Sequence[np.ndarray], resamples: int
) -> list[Estimate]:
    """Compare each system with the first, given each one's [sentences, statistics] array."""
    seed = os.environ.get("SACREBLEU_SEED", "12345").lower()
    scores = [metric.score(rows.sum(0), bs=resamples, seed=seed) for rows in statistics]
    samples = _resampled(metric, statistics, resamples, None if seed == "none" else int(seed))
    estimates = []
    for index, score in enumerate(scores):
        gain = score.value - scores[0].value
        p_value = _p_value(gain, samples[index] - samples[0]) if index else None
        estimates.append(Estimate(score, float(estimate_ci(samples[index])[1]), gain, p_value))
    return estimates


def _resampled(
    metric: CorpusMetric, statistics: Sequence[np.ndarray], resamples: int, seed: int | None
) -> np.ndarray:
    """Return [systems, resamples] scores. Unlike sacreBLEU, keep one resample in memory at once."""
    generator, count = np.random.default_rng(seed), len(statistics[0])
    by_system = np.array(statistics, float)  # [systems, sentences, statistics]
    scores = np.empty((len(statistics), resamples))
    for resample in range(resamples):
        times_drawn = np.bincount(generator.integers(count, size=count), minlength=count)
        scores[:, resample] = [metric.result(sums).score for sums in times_drawn @ by_system]
    return scores


def _p_value(gain: float, resampled_gains: np.ndarray) -> float:
    if gain == 0:  # sacreBLEU's test would call this significant.
        return 1.0
    sizes = np.abs(resampled_gains)
    return (int((sizes - sizes.mean() > abs(gain)).sum()) + 1) / (len(sizes) + 1)
