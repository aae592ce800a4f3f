"""Label-smoothed cross-entropy, fused with the output projection.

Tokens go through in chunks, each of which yields its gradients at once, so the [N, V] logits
never exist whole. Padding is weighted by zero and never cut out, so no shape depends on the data.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Losses(NamedTuple):
    """Sums over the real tokens, in nats."""

    objective: Tensor
    """The loss times the loss scale: what to backpropagate."""
    loss: Tensor
    nll: Tensor


class RowLosses(NamedTuple):
    """For each of N tokens."""

    objective: Tensor
    """The loss, and any penalty on top of it."""
    loss: Tensor
    nll: Tensor
    logit_grad: Tensor | None


class LossKernels:
    """The pieces of the loss that a backend may do its own way."""

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        # A traced loop unrolls into the graph, so keep it short.
        return -(-rows // 8)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def add_product(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """Add to an fp32 sum, which starts as None."""
        product = self.matmul(left, right)
        return product.float() if total is None else total.add_(product)

    def softmax_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's loss and NLL [N] and, given `weights`, the weighted gradient [N, V].

        It may overwrite `logits`.
        """
        spread = smoothing / (logits.shape[1] - 1)
        on_label = 1.0 - smoothing - spread
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        nll = -log_probs.gather(1, labels[:, None])[:, 0]
        loss = on_label * nll - spread * log_probs.sum(-1) if smoothing else nll
        if weights is None:
            return loss, nll, None
        gradient = log_probs.exp_().sub_(spread)
        gradient.scatter_add_(1, labels[:, None], torch.full_like(nll[:, None], -on_label))
        return loss, nll, gradient.mul_(weights[:, None]).to(logits.dtype)

    def twin_loss(
        self, logits: Tensor, labels: Tensor, smoothing: float, alpha: float, weights: Tensor
    ) -> RowLosses:
        """R-Drop (Liang et al., 2021), for the logits [2N, V] of two passes, one after the other.

        The objective is their mean loss plus alpha / 4 times KL(p, q) + KL(q, p). That sum equals
        the sum of (p - q) times the gap between their logits. It may overwrite `logits`.
        """
        both = logits.float().unflatten(0, (2, -1))  # [2, N, V]
        probabilities, gaps = both.softmax(-1), both - both.flip(0)
        mean_gaps = (probabilities * gaps).sum(-1, keepdim=True)
        pull = probabilities * (gaps - mean_gaps + 1) - probabilities.flip(0)
        pull = (pull * (weights * (alpha / 4))[:, None]).flatten(0, 1)
        losses, nlls, gradient = self.softmax_loss(
            both.flatten(0, 1), labels.repeat(2), smoothing, weights.repeat(2) / 2
        )
        loss, nll = losses.view(2, -1).mean(0), nlls.view(2, -1).mean(0)
        objective = loss + alpha / 4 * mean_gaps.sum((0, 2))
        return RowLosses(objective, loss, nll, pull.add_(gradient).to(logits.dtype))


def fusable_softmax_loss(
    logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For compilers: a comparison fuses with the softmax, where a gather or a scatter would not."""
    spread = smoothing / (logits.shape[1] - 1)
    on_label = 1.0 - smoothing - spread
    symbols = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    is_label = symbols == labels.int()[:, None]  # [N, V] bool
    log_probs = logits.float().log_softmax(-1)
    nll = -log_probs.masked_fill(~is_label, 0).sum(-1)
    loss = on_label * nll - spread * log_probs.sum(-1) if smoothing else nll
    if weights is None:
        return loss, nll, None
    gradient = log_probs.exp() - spread - on_label * is_label.float()
    return loss, nll, (gradient * weights[:, None]).to(logits.dtype)


def smoothed_cross_entropy(
    hidden: Tensor,  # [N, D], or [2, N, D] from two passes
    projection: Tensor,  # [V, D]
    labels: Tensor,  # [N] int64
    mask: Tensor,  # [N] fp32: 1 for a real token, 0 for padding
    smoothing: float,
    ops: LossKernels,
    scale: Tensor | float = 1.0,
    rdrop_alpha: float = 0.0,
) -> Losses:
    device_type = hidden.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        hidden, projection = hidden.to(dtype), projection.to(dtype)
    # The scale goes in here, as the gradient is rounded to the model's format in the forward pass.
    weights = mask * scale if torch.is_grad_enabled() else None
    passes = hidden if hidden.dim() == 3 else hidden[None]
    settings = (smoothing, rdrop_alpha, ops)
    return Losses(*_FusedLoss.apply(passes, projection, labels, mask, weights, *settings))


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        passes: Tensor,  # [1 or 2, N, D]
        projection: Tensor,
        labels: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        smoothing: float,
        alpha: float,
        ops: LossKernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def row_losses(logits: Tensor, chunk: slice) -> RowLosses:
            own = None if weights is None else weights[chunk]
            if len(passes) == 2:
                assert own is not None, "only training makes two passes"
                return ops.twin_loss(logits, labels[chunk], smoothing, alpha, own)
            loss, nll, logit_grad = ops.softmax_loss(logits, labels[chunk], smoothing, own)
            return RowLosses(loss, loss, nll, logit_grad)

        figures, hidden_grads = [], []
        projection_grad = None  # [D, V]: the product is quicker this way round
        size = -(-ops.loss_chunk_rows(len(passes) * len(labels), len(projection)) // len(passes))
        for start in range(0, len(labels), size):
            chunk = slice(start, start + size)
            hidden = passes[:, chunk].flatten(0, 1)
            rows = row_losses(ops.matmul(hidden, projection.T), chunk)
            figures.append(torch.stack([rows.objective, rows.loss, rows.nll]))
            if rows.logit_grad is None:
                continue
            hidden_grad = ops.matmul(rows.logit_grad, projection)
            hidden_grads.append(hidden_grad.unflatten(0, (len(passes), -1)))
            if ctx.needs_input_grad[1]:
                projection_grad = ops.add_product(projection_grad, hidden.T, rows.logit_grad)
            del rows  # so that the next chunk's logits can take the same memory
        if hidden_grads:
            ctx.save_for_backward(torch.cat(hidden_grads, dim=1), projection_grad)
        objectives, losses, nlls = torch.cat(figures, dim=1).unbind()
        loss, nll = (losses * mask).sum(), (nlls * mask).sum()
        ctx.mark_non_differentiable(loss, nll)
        return (objectives * (mask if weights is None else weights)).sum(), loss, nll

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, projection_grad = ctx.saved_tensors
        if projection_grad is not None:
            projection_grad = (projection_grad * upstream).to(hidden_grad.dtype).T
        return (hidden_grad * upstream).to(hidden_grad.dtype), projection_grad, *[None] * 6
