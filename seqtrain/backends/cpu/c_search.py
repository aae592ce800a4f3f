"""Calls the C kernels of the beam search."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqtrain.backends.cpu.library import Library, floats, whole_vectors

_PANEL = 32


class Projection:
    """Lays its weight out once. MKL does that for each product, which a few rows do not repay."""

    def __init__(self, library: Library, weight: Tensor) -> None:
        self._library, self._outputs = library, len(weight)
        padded = F.pad(weight.detach(), (0, 0, 0, -self._outputs % _PANEL))
        self._panels = padded.unflatten(0, (-1, _PANEL)).mT.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        *leading, depth = x.shape
        out = floats(*leading, self._outputs)
        self._library.call(
            "project",
            *(x.float().contiguous(), self._panels, out),
            *(x.numel() // depth, depth, self._outputs, torch.get_num_threads()),
        )
        return out


def attend(library: Library, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    rows, beam, heads, width = query.shape
    length, threads = keys.shape[2], torch.get_num_threads()
    # The caches are usually the filled start of longer ones, and must not be copied.
    room = keys.stride(1) // width
    if not keys.stride() == values.stride() == (heads * room * width, room * width, width, 1):
        keys, values, room = keys.contiguous(), values.contiguous(), length
    query = query.contiguous()
    out, scratch = torch.empty_like(query), floats(threads, 2, whole_vectors(length))
    library.call(
        "attend_in_beams",
        *(query, keys, values, mask.float().contiguous(), out, scratch, scratch.shape[2]),
        *(rows, beam, heads, width, room, length, mask.shape[1], threads),
    )
    return out


def log_softmax(library: Library, logits: Tensor) -> Tensor:
    logits, size = logits.contiguous(), logits.shape[-1]
    rows = logits.numel() // size
    library.call("log_softmax_in_place", logits, rows, size, torch.get_num_threads())
    return logits


def best(library: Library, log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, beam, size = log_probs.shape
    count = min(count, beam * size)
    totals = floats(rows, count)
    places = torch.empty_like(totals, dtype=torch.int64)
    library.call(
        "best_continuations",
        *(log_probs.float().contiguous(), scores.float().contiguous(), totals, places),
        *(rows, beam, size, count, torch.get_num_threads()),
    )
    return totals, places
