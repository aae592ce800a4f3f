"""Token and position embeddings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# fairseq's position tables keep rows 0 and 1 for nothing and for padding.
FIRST_POSITION = 2

RowSink = Callable[[Tensor, Tensor, Tensor], None]
"""Takes ids [N] int64, their rows' gradients [N, D], and [N] bool, True = a real lookup."""


class Embedding(nn.Module):
    """Rows looked up by id.

    Autograd would sum the gradients of a repeated row in the table's own format, where bf16 stops
    counting at 256. So training sets `sink`, which gets them unsummed and adds them in fp32.
    """

    def __init__(self, rows: int, width: int, fixed_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.fixed_dtype = fixed_dtype
        """The table's format whatever the model's is."""
        self.sparse = False
        """Whether an update touches only the rows that were looked up."""
        self.sink: RowSink | None = None

    def forward(self, ids: Tensor, real: Tensor | None, upcast: bool = False) -> Tensor:
        """ids [...] -> [..., D]. `real` is False at padding; None means that there is none."""
        weight, sink, ids = self.weight, self.sink, ids.long()
        training = torch.is_grad_enabled() and weight.requires_grad
        rows = F.embedding(ids, weight.detach()).to(self.fixed_dtype or weight.dtype)
        rows = rows.float() if upcast else rows
        if training and sink is None:
            # Adds zero, through which the gradient bypasses the rounding to the table's format.
            exact = F.embedding(ids, weight.float())
            rows = rows + (exact - exact.detach()).to(rows.dtype)
        elif training and sink is not None:
            used = torch.ones_like(ids, dtype=torch.bool) if real is None else real
            rows.requires_grad_().register_hook(
                lambda grad: sink(ids.flatten(), grad.flatten(0, -2), used.flatten())
            )
        return rows


class LearnedPositions(Embedding):
    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__(max_positions + FIRST_POSITION, width)

    def at(self, positions: Tensor) -> Tensor:
        return self.forward(positions + FIRST_POSITION, None)


class Sinusoids(nn.Module):
    """All sines, then all cosines, as fairseq lays them out."""

    table: Tensor

    def __init__(self, max_positions: int, width: int) -> None:
        super().__init__()
        half = width // 2
        rates = 10000.0 ** (-torch.arange(half, dtype=torch.float64) / max(half - 1, 1))
        angles = (torch.arange(max_positions) + FIRST_POSITION)[:, None] * rates
        table = F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))
        self.register_buffer("table", table.float(), persistent=False)

    def at(self, positions: Tensor) -> Tensor:
        return F.embedding(positions.long(), self.table)
