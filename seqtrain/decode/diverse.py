"""Beam searches with more diverse hypotheses. As in fairseq, scores include the penalties."""

import numpy as np
import torch
from torch import Tensor

from seqtrain.decode.strategy import Strategy, count_to


class DiverseGroups(Strategy):
    """Diverse beam search (Vijayakumar et al., 2016), with the Hamming penalty.

    Of G groups, group g has the positions g, g + G, ... of the beam. The groups choose in turn, and
    a token is penalised once for each candidate of an earlier group that chose it.
    """

    @property
    def first_hypotheses(self) -> int:
        return self.options.diverse_beam_groups

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        groups, (count, _, size) = self.options.diverse_beam_groups, log_probs.shape
        penalties = log_probs.new_zeros(count * size)  # [B * V]
        all_totals, all_indices = [], []
        for group in range(groups):
            totals, indices = self.best(
                log_probs[:, group::groups] - penalties.view(count, 1, size),
                scores[:, group::groups].contiguous(),
                2 * self.options.beam // groups,
            )
            parents, tokens = indices // size * groups + group, indices % size
            all_totals.append(totals)
            all_indices.append(parents * size + tokens)
            taken = count_to(count, like=tokens)[:, None] * size + tokens
            costs = totals.isfinite().float() * self.options.diverse_beam_strength
            penalties = penalties.index_add(0, taken.flatten(), costs.flatten())
        return torch.stack(all_totals, 2).flatten(1), torch.stack(all_indices, 2).flatten(1)


class DiverseSiblings(Strategy):
    """Penalises the nth best continuation of a hypothesis by n times a rate (Li et al., 2016)."""

    def step_input(self, sentences: np.ndarray, length: int) -> np.ndarray:
        """Return the diversity rate, [B]. It is 0 at the first step, where all are siblings."""
        return np.full(len(sentences), self.options.diversity_rate if length else 0, np.float32)

    def candidates(
        self, log_probs: Tensor, scores: Tensor, step_input: Tensor | None, rows: slice
    ) -> tuple[Tensor, Tensor]:
        assert step_input is not None
        (count, width, size), wanted = log_probs.shape, 2 * self.options.beam
        totals, tokens = self.best(log_probs.view(-1, 1, size), scores.reshape(-1, 1), wanted)
        penalties = step_input[:, None, None] * (count_to(wanted, like=totals) + 1)
        totals = totals.view(count, width, wanted) - penalties
        indices = tokens.view(count, width, wanted) + count_to(width, like=tokens)[:, None] * size
        totals, winners = self.ops.top_k(totals.flatten(1), wanted)
        return totals, self.ops.take(indices.flatten(1), winners)
