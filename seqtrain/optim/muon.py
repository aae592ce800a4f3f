"""Muon (Jordan et al., 2024): orthogonalised momentum for the layers' matrices, Adam elsewhere."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from seqtrain.config.optim import OptimizerOptions
from seqtrain.optim.optimizers import Adam, StateShapes, Tick
from seqtrain.optim.slots import Target

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, R, C] with every singular value pushed to about 1, by Newton-Schulz steps in `dtype`."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


class Muon(Adam):
    def __init__(self, options: OptimizerOptions, dtype: torch.dtype) -> None:
        super().__init__(options)
        self._dtype = dtype

    def state_shapes(self, name: str, shape: tuple[int, ...]) -> StateShapes:
        if ".layers." in name and len(shape) == 2:
            return {"momentum_buffer": shape}
        return super().state_shapes(name, shape)

    def step(self, targets: Sequence[Target], tick: Tick) -> None:
        super().step([target for target in targets if "exp_avg" in target.state], tick)
        by_shape = defaultdict(list)
        for target in targets:
            if "momentum_buffer" in target.state:
                by_shape[target.value.shape].append(target)
        momentum = 0.95 if self.options.momentum is None else self.options.momentum
        lr = tick.lr * (self.options.muon_lr / self.options.lr[0])
        for (rows, columns), group in by_shape.items():
            for _, _, grad, state in group:
                grad.add_(state["momentum_buffer"].mul_(momentum).add_(grad), alpha=momentum)
            directions = orthogonalise(torch.stack([t.grad for t in group]), self._dtype)
            updates = directions * (lr * max(1.0, rows / columns) ** 0.5)
            for target, update in zip(group, updates, strict=True):
                self._decay(target.value, lr)
                target.value.sub_(update)
