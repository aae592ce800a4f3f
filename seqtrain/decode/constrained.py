"""Beam search under lexical constraints, by dynamic beam allocation (Post and Vilar, 2018).

Candidates that have met the same number of constraint tokens form a bank, and the banks take turns
to fill the beam. At every step, the device finds the candidates and the host orders them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqtrain.decode.constraints import ConstraintState, first_state
from seqtrain.decode.strategy import Request, Strategy, count_to
from seqtrain.text.tokenizer import WORD_START
from seqtrain.text.words import joins_a_word

_Candidate = tuple[float, int]
"""A total score and a flat index (parent * V + token)."""


class Constrained(Strategy):
    stays_on_device = False

    def start(self, requests: Sequence[Request]) -> None:
        ordered = self.options.constraints == "ordered"
        self._states = [
            [first_state(request.constraints, ordered=ordered)] * self.options.beam
            for request in requests
        ]
        self._must_end_word = np.zeros((len(requests), self.options.beam), bool)
        # No state has more next tokens than this. Rounding up to a power of two limits the number
        # of compiled shapes.
        most = 2 if ordered else 2 * max(len(request.constraints) for request in requests)
        self._most_next_tokens = 1 << max(most - 1, 0).bit_length()

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray:
        """Return [B, K, 2 + N]: whether a hypothesis must go on, whether its word must end, and
        its next tokens, padded.
        """
        self._rows = [self._states[sentence] for sentence in sentences]
        size = len(sentences), self.options.beam, 2 + self._most_next_tokens
        found = np.full(size, self.target.pad)  # The search never picks the padding token.
        for row, states in zip(found, self._rows, strict=True):
            for cells, state in zip(row, states, strict=True):
                values = [not state.is_finished, False, *state.next_tokens()]
                cells[: len(values)] = values
        found[:, :, 1] = self._must_end_word[sentences]
        return found

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        assert step_input is not None
        totals, indices = self._pool(log_probs, scores, step_input[:, : scores.shape[1]])
        pools = zip(self._rows[rows], totals.cpu().tolist(), indices.cpu().tolist(), strict=True)
        chosen = [self._allocate(states, *pool) for states, *pool in pools]
        new_totals = torch.tensor([[total for total, _ in row] for row in chosen])
        new_indices = torch.tensor([[index for _, index in row] for row in chosen])
        return new_totals.to(totals.device), new_indices.to(indices.dtype).to(indices.device)

    def advance(self, sentences: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        for sentence, *choices in zip(sentences, parents.tolist(), tokens.tolist(), strict=True):
            steps = [(self._states[sentence][p], t) for p, t in zip(*choices, strict=True)]
            self._states[sentence] = states = [before.after(token) for before, token in steps]
            self._must_end_word[sentence] = [
                state.tokens_met > before.tokens_met
                and state.is_at_phrase_end
                and joins_a_word(self.target.symbols[token][-1])
                for state, (before, token) in zip(states, steps, strict=True)
            ]

    @cached_property
    def _continues_a_word(self) -> Tensor | None:
        """[V] bool. Only SentencePiece needs this, as other subwords say where their word ends."""
        symbols = self.target.symbols
        if self.options.constraints_are_words and any(s.startswith(WORD_START) for s in symbols):
            return torch.tensor([joins_a_word(symbol[:1]) for symbol in symbols])
        return None

    def _pool(self, log_probs: Tensor, scores: Tensor, rules: Tensor) -> tuple[Tensor, Tensor]:
        """Pool the candidates: the overall best, each hypothesis's best, and constraint tokens."""
        (count, width, size), next_tokens = log_probs.shape, rules[:, :, 2:]
        log_probs[:, :, self.target.eos] += torch.where(rules[:, :, 0] > 0, -math.inf, 0.0)
        if self._continues_a_word is not None:
            banned = (rules[:, :, 1:2] > 0) & self._continues_a_word.to(log_probs.device)
            log_probs.masked_fill_(banned, -math.inf)
        totals, indices = self.best(log_probs, scores, 2 * self.options.beam)
        greedy_totals, greedy_tokens = self.best(
            log_probs.view(-1, 1, size), scores.reshape(-1, 1), 1
        )
        offsets = count_to(width, like=indices) * size
        wanted = (next_tokens + offsets[:, None]).flatten(1)
        wanted_scores = self.ops.take(log_probs.flatten(1), wanted).view_as(next_tokens)
        return (
            torch.cat(
                [
                    totals,
                    greedy_totals.view(count, -1),
                    (wanted_scores + scores[..., None]).flatten(1),
                ],
                dim=1,
            ),
            torch.cat([indices, greedy_tokens.view(count, -1) + offsets, wanted], dim=1),
        )

    def _allocate(
        self, states: list[ConstraintState], totals: list[float], indices: list[int]
    ) -> list[_Candidate]:
        """Take the best of each bank, the most advanced bank first; then each second best, etc."""
        size, count = len(self.target), 2 * self.options.beam
        pool = {p: total for p, total in zip(indices, totals, strict=True) if math.isfinite(total)}
        banks = {index: states[index // size].after(index % size).tokens_met for index in pool}
        turns, seen = {}, Counter[int]()
        for index in sorted(pool, key=lambda index: (-banks[index], -pool[index])):
            turns[index] = seen[banks[index]] * (len(pool) + 1) - banks[index]
            seen[banks[index]] += 1
        chosen = [(pool[index], index) for index in sorted(turns, key=turns.__getitem__)[:count]]
        return chosen + [(-math.inf, 0)] * (count - len(chosen))
