"""Summarises tensors in a way that adds up over batches and workers, however they are packed.

fairseq's interpreter runs this too, to summarise its own layers.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from seqtrain.ops.dropout import scramble

_PATTERNS = 24
_CHUNK_ROWS = 4096


class Summarizer:
    """Accumulates the summaries of one update, as `layers.Summaries` describes them."""

    def __init__(self) -> None:
        self.sums: dict[str, dict[str, Tensor]] = {
            kind: {} for kind in ("batch", "weight", "output", "gradient")
        }

    def add_tokens(
        self, kind: str, name: str, values: Tensor, sentences: Tensor, positions: Tensor
    ) -> None:
        """`values` [N, D] belong to the real tokens that `sentences` and `positions` [N] name."""
        self._add(kind, name, _summary(values, scramble(sentences.int() + 1) ^ positions.int()))

    def add_parameters(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            rows = torch.arange(len(tensor), dtype=torch.int32)
            self._add(kind, name, _summary(tensor.reshape(len(tensor), -1), rows))

    def merge(self, other: Mapping[str, Mapping[str, list[float]]]) -> None:
        """Add the result of another worker's `as_lists`."""
        for kind, named in other.items():
            for name, summary in named.items():
                self._add(kind, name, torch.tensor(summary, dtype=torch.float64))

    def _add(self, kind: str, name: str, summary: Tensor) -> None:
        self.sums[kind][name] = self.sums[kind].get(name, 0.0) + summary

    def as_lists(self) -> dict[str, dict[str, list[float]]]:
        return {
            kind: {name: summary.tolist() for name, summary in named.items()}
            for kind, named in self.sums.items()
        }


def _summary(values: Tensor, row_ids: Tensor) -> Tensor:
    """Summarise `values` [N, D] on the CPU, given int32 `row_ids` [N], as [1 + _PATTERNS]."""
    column_signs = _signs(torch.arange(values.shape[1], dtype=torch.int32), salt=0x51ED27)
    summary = torch.zeros(1 + _PATTERNS, dtype=torch.float64)
    for rows, ids in zip(values.split(_CHUNK_ROWS), row_ids.split(_CHUNK_ROWS), strict=True):
        exact = rows.double()
        summary[0] += exact.square().sum()
        summary[1:] += (exact @ column_signs * _signs(ids, salt=0x2F6B1D)).sum(0)
    return summary


def _signs(ids: Tensor, salt: int) -> Tensor:
    """Hash int32 `ids` [N] to pseudo-random signs [N, _PATTERNS]."""
    bits = scramble(ids ^ salt)[:, None] >> torch.arange(_PATTERNS, dtype=torch.int32)
    return (bits & 1).double() * 2 - 1
