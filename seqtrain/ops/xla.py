"""Fast forms for XLA: written element by element, so that its compiler fuses them."""

from collections.abc import Callable

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqtrain.ops.reference import Ops, fusable_softmax_loss

_LOGITS_PER_CHUNK = 1 << 25
_MOST_CHUNKS = 8  # the loop over them unrolls into the graph


class XlaOps(Ops):
    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        # torch_xla's own goes through a batch norm, with statistics in the format of x.
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        scaled = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + norm.eps)
        return (scaled * norm.weight.float() + norm.bias.float()).to(x.dtype)

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        chunks = min(_MOST_CHUNKS, -(-rows * vocabulary_size // _LOGITS_PER_CHUNK))
        return -(-rows // chunks)

    def softmax_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return fusable_softmax_loss(logits, labels, smoothing, weights)

    def recompute(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The second pass starts behind a barrier, or the compiler would merge the two."""
        autocast = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
        upstream: list[Tensor] = []

        def run() -> Tensor:
            if not upstream:
                return layer(x)
            held = [x.detach().clone(), upstream.pop().clone()]
            xm.optimization_barrier_(held)
            with torch.autocast("xla", enabled=autocast[0], dtype=autocast[1]):
                return layer(held[0].requires_grad_(x.requires_grad))

        # Given a tensor, `checkpoint` would look for a module torch.xla, and there is none.
        out: Tensor = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        out.register_hook(upstream.append)
        return out


class SpmdOps(XlaOps):
    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        # The rows are spread over the devices, and a slice of them would lie on a few.
        return rows
