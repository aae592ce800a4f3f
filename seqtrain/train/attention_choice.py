"""Chooses among a GPU's attention kernels, by timing them on the job's own batches."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from seqtrain.backends.base import Backend
from seqtrain.data.batch import Batch
from seqtrain.errors import is_out_of_memory
from seqtrain.model.embeddings import DTYPES
from seqtrain.ops.cuda.torch_ops import SENTENCES
from seqtrain.ops.mask import AttentionMask
from seqtrain.train.trainer import Trainer

logger = logging.getLogger(__name__)

_BATCHES = 4
_ROUNDS, _CALLS_IN_A_ROUND = 4, 5
# Only our kernel gives equal bits in a repeated run, so it wins unless it is clearly slower.
_TIE = 1.1


def choose_attention(trainer: Trainer, earlier: str | None) -> None:
    """`earlier` is the choice of the run that is resumed. All workers must call this together."""
    backend, fused = trainer.backend, trainer.backend.ops.fused_kernels
    kernels = fused.variants.get("attention", [])
    if earlier in kernels:
        fused.chosen["attention"] = earlier
        logger.info(f"attention uses the {earlier} kernel, as it did before this resume")
    elif len(kernels) > 1:
        updates = list(islice(trainer.loader.rest_of_epoch(trainer.state.epoch, 0), _BATCHES))
        batches = [backend.transfer(update.rounds[0]) for update in updates]
        by_worker = backend.group.gather([_time(trainer, kernel, batches) for kernel in kernels])
        # The slowest worker sets the pace.
        seconds = dict(zip(kernels, map(max, zip(*by_worker, strict=True)), strict=True))
        best = min(
            kernels, key=lambda kernel: seconds[kernel] / (_TIE if kernel == SENTENCES else 1)
        )
        fused.chosen["attention"] = best
        times = ", ".join(f"{kernel} {seconds[kernel] * 1e3:.3g} ms" for kernel in kernels)
        logger.info(f"attention uses the {best} kernel; on {len(batches)} batches: {times}")


def _time(trainer: Trainer, kernel: str, batches: Sequence[Batch]) -> float:
    trainer.backend.ops.fused_kernels.chosen["attention"] = kernel
    try:
        return seconds_of(partial(_attend, trainer, batches), trainer.backend)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return math.inf  # Training will split such batches.


def _attend(trainer: Trainer, batches: Sequence[Batch], zero: Tensor) -> None:
    """Run each of the model's three kinds of attention on each batch, forward and backward."""
    encoder, decoder = trainer.cfg.model.encoder, trainer.cfg.model.decoder
    new = partial(zero.new_zeros, dtype=DTYPES[trainer.precision.name], requires_grad=True)
    for source, target, _ in batches:
        sources, targets = source.tokens.shape, target.tokens.shape
        for stack, mask, parts in (
            (encoder, AttentionMask.same_sentence(source, source), [(sources, 3)]),
            (decoder, AttentionMask.causal(target), [(targets, 3)]),
            (decoder, AttentionMask.same_sentence(target, source), [(targets, 1), (sources, 2)]),
        ):
            projections = [new((*shape, count * stack.width)) for shape, count in parts]
            out = trainer.backend.ops.attention(projections, stack.heads, mask, None)
            torch.autograd.grad(out, projections, out.detach())


def seconds_of(step: Callable[[Tensor], None], backend: Backend) -> float:
    """Time a step as training would run it, so in a graph if it has graphs.

    The quickest round counts, as the first one warms up and captures.
    """
    captured, zero, rounds = backend.capture(step), torch.zeros(1, device=backend.device), []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        for _ in range(_CALLS_IN_A_ROUND):
            captured(zero)
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - began)
    return min(rounds) / _CALLS_IN_A_ROUND
