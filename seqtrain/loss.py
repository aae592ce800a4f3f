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


class LossKernels:
    """The pieces of the loss that a backend may do its own way."""

    def loss_chunk_rows(self, rows: int, vocabulary_size: int) -> int:
        # A traced loop unrolls into the graph, so keep it short.
        return -(-rows // 8)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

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


def smoothed_cross_entropy(
    hidden: Tensor,  # [N, D]
    projection: Tensor,  # [V, D]
    labels: Tensor,  # [N] int64
    mask: Tensor,  # [N] fp32: 1 for a real token, 0 for padding
    smoothing: float,
    kernels: LossKernels,
    scale: Tensor | float = 1.0,
) -> Losses:
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        hidden, projection = hidden.to(dtype), projection.to(dtype)
    # The scale goes in here, as the gradient is rounded to the model's format in the forward pass.
    weights = mask * scale if torch.is_grad_enabled() else None
    fused = _FusedLoss.apply(hidden, projection, labels, mask, weights, smoothing, kernels)
    return Losses(*fused)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        projection: Tensor,
        labels: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        smoothing: float,
        kernels: LossKernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, nlls, hidden_grads = [], [], []
        projection_grad = None  # [D, V]: the product is quicker this way round
        size = kernels.loss_chunk_rows(len(hidden), len(projection))
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            loss, nll, logit_grad = kernels.softmax_loss(
                kernels.matmul(hidden[chunk], projection.T),
                labels[chunk],
                smoothing,
                None if weights is None else weights[chunk],
            )
            losses.append(loss)
            nlls.append(nll)
            if logit_grad is None:
                continue
            hidden_grads.append(kernels.matmul(logit_grad, projection))
            if ctx.needs_input_grad[1]:
                part = kernels.matmul(hidden[chunk].T, logit_grad)
                projection_grad = (
                    part.float() if projection_grad is None else projection_grad.add_(part)
                )
        if hidden_grads:
            ctx.save_for_backward(torch.cat(hidden_grads), projection_grad)
        token_losses = torch.cat(losses)
        loss, nll = (token_losses * mask).sum(), (torch.cat(nlls) * mask).sum()
        ctx.mark_non_differentiable(loss, nll)
        return (token_losses * (mask if weights is None else weights)).sum(), loss, nll

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, projection_grad = ctx.saved_tensors
        if projection_grad is not None:
            projection_grad = (projection_grad * upstream).to(hidden_grad.dtype).T
        return (hidden_grad * upstream).to(hidden_grad.dtype), projection_grad, *[None] * 5
