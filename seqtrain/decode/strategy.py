"""How a step of the search picks its candidates. `Strategy` itself is the plain beam search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.config.search import SearchOptions
from seqtrain.ops.reference import Ops
from seqtrain.text.dictionary import Dictionary


@dataclass(frozen=True)
class Request:
    """The search's input for one sentence, apart from its source."""

    number: int
    """The sentence's position in the input, which seeds sampling."""
    longest: int
    """The maximum number of tokens before the end marker."""
    prefix: Sequence[int] = ()
    constraints: Sequence[Sequence[int]] = ()
    """Phrases that every translation must contain."""


class Strategy:
    """Picks each step's candidates. Only `candidates` runs on the device.

    The argument `sentences` [B] gives the index of each row's request.
    """

    stays_on_device = True
    """Whether `candidates` reads nothing back, so that a step can be replayed."""

    def __init__(self, options: SearchOptions, target: Dictionary, ops: Ops) -> None:
        self.options, self.target, self.ops = options, target, ops

    @property
    def first_hypotheses(self) -> int:
        """The number of live hypotheses at the first step, where they are all identical."""
        return 1

    def start(self, requests: Sequence[Request]) -> None:
        """Begin a new batch."""

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray | None:
        """Return what `candidates` needs from the host at this step, as [B, ...]."""
        return None

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Return total scores and flat indices (parent * V + token), both [B, C] with C >= beam.

        `log_probs` [B, K, V], `scores` [B, K] and `step_input` cover the batch's `rows`. Earlier
        candidates enter the beam first.
        """
        # Twice the beam size leaves a full beam even if every hypothesis ends.
        return self.best(log_probs, scores, 2 * self.options.beam)

    def advance(self, sentences: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        """Receive a step's choices [B, K]. This is called only if `stays_on_device` is False."""

    def best(self, log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return exactly `count` candidates, best first, padded with scores of -inf."""
        totals, indices = self.ops.best_continuations(log_probs, scores, count)
        if missing := count - totals.shape[1]:
            return F.pad(totals, (0, missing), value=-math.inf), F.pad(indices, (0, missing))
        return totals, indices


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, dtype=like.dtype, device=like.device)
