"""Beam search under lexical constraints, by dynamic beam allocation (Post and Vilar, 2018).

Candidates that have met equally many constraint tokens form a bank, and the banks take turns in
filling the beam. The device finds the candidates and the host orders them, at every step.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqtrain.decode.constraints import ConstraintState, first_state
from seqtrain.decode.strategy import Request, Strategy, count_to

_Candidate = tuple[float, int]
"""A total score and a place."""


class Constrained(Strategy):
    stays_on_device = False

    def start(self, requests: Sequence[Request]) -> None:
        ordered = self.options.constraints == "ordered"
        self._states = [
            [first_state(request.constraints, ordered=ordered)] * self.options.beam
            for request in requests
        ]
        # No state has more next tokens. A power of two keeps compiled shapes few.
        most = 2 if ordered else 2 * max(len(request.constraints) for request in requests)
        self._most_next_tokens = 1 << max(most - 1, 0).bit_length()

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray:
        """[B, K, 1 + N]: 1 where a hypothesis may not end yet, then its next tokens and padding."""
        self._rows = [self._states[sentence] for sentence in sentences]
        size = len(sentences), self.options.beam, 1 + self._most_next_tokens
        found = np.full(size, self.target.pad)  # which the search has ruled out
        for row, states in zip(found, self._rows, strict=True):
            for slots, state in zip(row, states, strict=True):
                values = [not state.is_finished, *state.next_tokens()]
                slots[: len(values)] = values
        return found

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        assert step_input is not None
        totals, places = self._pool(log_probs, scores, step_input[:, : scores.shape[1]])
        pools = zip(self._rows[rows], totals.cpu().tolist(), places.cpu().tolist(), strict=True)
        chosen = [self._allocate(states, *pool) for states, *pool in pools]
        new_totals = torch.tensor([[total for total, _ in row] for row in chosen])
        new_places = torch.tensor([[place for _, place in row] for row in chosen])
        return new_totals.to(totals.device), new_places.to(places.dtype).to(places.device)

    def advance(self, sentences: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        for sentence, *choices in zip(sentences, parents.tolist(), tokens.tolist(), strict=True):
            states = self._states[sentence]
            self._states[sentence] = [states[p].after(t) for p, t in zip(*choices, strict=True)]

    def _pool(self, log_probs: Tensor, scores: Tensor, rules: Tensor) -> tuple[Tensor, Tensor]:
        """The best of all, each hypothesis's own best, and those that meet a constraint token."""
        (count, width, size), next_tokens = log_probs.shape, rules[:, :, 1:]
        log_probs[:, :, self.target.eos] += torch.where(rules[:, :, 0] > 0, -math.inf, 0.0)
        totals, places = self.best(log_probs, scores, 2 * self.options.beam)
        own_totals, own_tokens = self.best(log_probs.view(-1, 1, size), scores.reshape(-1, 1), 1)
        firsts = count_to(width, like=places) * size
        wanted = (next_tokens + firsts[:, None]).flatten(1)
        wanted_scores = self.ops.take(log_probs.flatten(1), wanted).view_as(next_tokens)
        return (
            torch.cat(
                [
                    totals,
                    own_totals.view(count, -1),
                    (wanted_scores + scores[..., None]).flatten(1),
                ],
                dim=1,
            ),
            torch.cat([places, own_tokens.view(count, -1) + firsts, wanted], dim=1),
        )

    def _allocate(
        self, states: list[ConstraintState], totals: list[float], places: list[int]
    ) -> list[_Candidate]:
        """The best of each bank, from the fullest bank down; then their second best, and so on."""
        size, count = len(self.target), 2 * self.options.beam
        pool = {p: total for p, total in zip(places, totals, strict=True) if math.isfinite(total)}
        banks = {place: states[place // size].after(place % size).tokens_met for place in pool}
        turns, seen = {}, Counter[int]()
        for place in sorted(pool, key=lambda place: (-banks[place], -pool[place])):
            turns[place] = seen[banks[place]] * (len(pool) + 1) - banks[place]
            seen[banks[place]] += 1
        chosen = [(pool[place], place) for place in sorted(turns, key=turns.__getitem__)[:count]]
        return chosen + [(-math.inf, 0)] * (count - len(chosen))
