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
    """What is asked for one sentence."""

    number: int
    """The sentence's place in the input, from which sampling draws."""
    longest: int
    """The most tokens before the end marker."""
    prefix: Sequence[int] = ()
    constraints: Sequence[Sequence[int]] = ()
    """Phrases that every translation must hold."""


class Strategy:
    """Only `candidates` runs on the device. `sentences` [B] names each row's request."""

    stays_on_device = True
    """Whether `candidates` reads nothing back, so that a step can be replayed."""

    def __init__(self, options: SearchOptions, target: Dictionary, ops: Ops) -> None:
        self.options, self.target, self.ops = options, target, ops

    @property
    def first_hypotheses(self) -> int:
        """How many are live at the first step, where all are the same one."""
        return 1

    def start(self, requests: Sequence[Request]) -> None:
        """Take up a new batch."""

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray | None:
        """[B, ...]: what `candidates` needs from the host at this step."""
        return None

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Total scores and places (parent * V + token), both [B, C] with C at least the beam.

        `log_probs` [B, K, V], `scores` [B, K] and `step_input` are those of the batch's `rows`.
        The earlier a candidate stands, the sooner it gets a place in the beam.
        """
        # Twice the beam leaves a full one even if every hypothesis ends.
        return self.best(log_probs, scores, 2 * self.options.beam)

    def advance(self, sentences: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        """Unless it stays on the device, it is told each step's choices [B, K]."""

    def best(self, log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Exactly `count` candidates, best first. Those that are missing score -inf."""
        totals, places = self.ops.best_continuations(log_probs, scores, count)
        if missing := count - totals.shape[1]:
            return F.pad(totals, (0, missing), value=-math.inf), F.pad(places, (0, missing))
        return totals, places


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, dtype=like.dtype, device=like.device)
