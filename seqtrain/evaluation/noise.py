"""Ranks the pairs of a corpus by a model's loss. Misaligned and broken pairs come first."""

import heapq
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from seqtrain.config.decode import DEFAULT_BUFFER_LINES
from seqtrain.config.evaluate import EvaluateSettings
from seqtrain.corpus.rows import Occurrences
from seqtrain.decode.output import Write, progress_bar
from seqtrain.evaluation.model import Model
from seqtrain.evaluation.texts import ParallelText
from seqtrain.metrics.metrics_file import strict
from seqtrain.urls import redact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairLoss:
    file: str
    line: int
    source: str
    target: str
    direction: str
    loss: float
    """The negative log-likelihood in bits per target token, without label smoothing."""


@dataclass(frozen=True)
class Ranking:
    text: str
    direction: str
    pairs: int
    mean_loss: float
    """The mean of the pairs' losses."""
    worst: list[PairLoss]


def rank_pairs(
    model: Model, text: ParallelText, settings: EvaluateSettings, write: Write | None
) -> Ranking:
    """Keep only the worst pairs in memory. `write` gets a line of JSON for every pair."""
    worst: list[PairLoss] = []
    count, total = 0, 0.0
    with progress_bar(None, settings.hides_progress) as bar:
        for block in _losses_in_blocks(model, text):
            worst = heapq.nlargest(settings.worst, [*worst, *block], key=lambda pair: pair.loss)
            count += len(block)
            total += sum(pair.loss for pair in block)
            if write:
                write(json.dumps(strict(redact(vars(p))), ensure_ascii=False) for p in block)
            bar.update(len(block))
    return Ranking(text.name, "-".join(text.direction), count, total / max(count, 1), worst)


def _losses_in_blocks(model: Model, text: ParallelText) -> Iterator[list[PairLoss]]:
    pairs, too_long = text.pairs(), Occurrences()
    while block := list(islice(pairs, DEFAULT_BUFFER_LINES)):
        scored = []
        for pair, loss in zip(block, model.losses(block, text.direction), strict=True):
            if loss is None:
                too_long.add(pair.file, pair.line)
            else:
                scored.append(PairLoss(*pair, "-".join(text.direction), loss))
        yield scored
    if too_long.count:
        logger.warning(
            f"{too_long.count:,} pair(s) are too long for the model, and are not ranked "
            f"({too_long.describe()})"
        )
