"""One step: each batch adds its gradient, then the optimiser moves."""

import logging
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from seqtrain.backends.base import is_out_of_memory
from seqtrain.data.batch import Batch, Shape, filler, split_rows
from seqtrain.ops.dropout import step_key
from seqtrain.ops.loss import Losses
from seqtrain.train.run import Run

logger = logging.getLogger(__name__)

PHASES = TRANSFER, FORWARD, BACKWARD, UPDATE = "transfer", "forward and loss", "backward", "update"


def totals_of(batch: Batch, losses: Losses) -> Tensor:
    """A batch's share of `Weights.totals`."""
    target = batch.target
    real = target.segments > 0
    marks = (real, real & (target.positions == 0), target.segments >= 0, batch.source.segments > 0)
    return torch.stack([losses.loss, losses.nll, *(mark.float().sum() for mark in marks)])


class Stepper:
    def __init__(self, run: Run, unread_steps: int) -> None:
        self._run = run
        self._possible_skips = range(unread_steps if run.updater.loss_scale else 1)
        self._pass = run.backend.repeated(self._add_gradient)
        self._most_slots = math.inf
        """Larger batches have run out of memory, and go through in pieces."""

    def rehearse(self, shapes: Sequence[Shape]) -> None:
        """Run these shapes on padding, so that they compile, or exhaust memory, at the start."""
        run = self._run
        for shape in shapes:
            self._add_gradients([[filler(shape)] * len(run.backend.ranks)], self._key(), False)
        run.weights.clear()
        run.backend.launch()

    def step(self, rounds: list[list[Batch]], share_of_epoch: float) -> Tensor:
        """The step's figures, still on the device."""
        run, key = self._run, self._key()
        self._seed_fused_dropout()
        self._add_gradients(rounds, key, True)
        updates, epoch = run.progress.num_updates, run.progress.epoch
        rates = [
            run.schedule.rate(max(0, updates - skips), epoch, share_of_epoch)
            for skips in self._possible_skips
        ]
        with record_function(UPDATE):
            row = run.updater.step(rates, run.meters.skipped, key)
            run.backend.launch()
        return row

    def _key(self) -> Tensor:
        run = self._run
        key = step_key(run.settings.seed, run.progress.steps)
        return key.to(run.backend.device, non_blocking=True)

    def _seed_fused_dropout(self) -> None:
        """A GPU's fused attention draws from torch's generator, which no checkpoint holds."""
        run, group = self._run, self._run.backend.group
        if not run.has_portable_randomness:
            key = int(step_key(run.settings.seed, run.progress.steps))
            torch.manual_seed(key * group.size + group.rank)

    def _add_gradients(self, rounds: list[list[Batch]], key: Tensor, exchanges: bool) -> None:
        """On running out of memory, start over with smaller pieces: the sum stays the same."""
        backend, weights = self._run.backend, self._run.weights
        while True:
            pieces = [piece for batches in rounds for piece in self._pieces(batches)]
            try:
                for piece in pieces:
                    with record_function(TRANSFER):
                        batch = backend.transfer(piece)
                    self._pass(batch, key, exchanges and piece is pieces[-1])
                    backend.launch()
                return
            except Exception as error:
                shape = piece[0].shape
                can_split = shape.rows > 1 and not backend.traces and weights.can_start_over()
                if not (is_out_of_memory(error) and can_split):
                    raise
            self._most_slots = shape.slots - 1
            logger.log(
                logging.ERROR if backend.group.rank else logging.WARNING,  # only errors are unmuted
                "on rank %d, a %s batch ran out of memory; such batches go in pieces now",
                *(backend.group.rank, shape),
            )
            weights.clear()

    def _pieces(self, batches: list[Batch]) -> Iterator[list[Batch]]:
        shape = batches[0].shape
        if shape.slots <= self._most_slots or shape.rows == 1:
            yield batches
            return
        for half in split_rows(batches[0]):
            yield from self._pieces([half])

    def _add_gradient(self, batch: Batch, key: Tensor, last: bool) -> None:
        run, weights, settings = self._run, self._run.weights, self._run.settings
        ops, scale = run.backend.ops, run.updater.scale
        with record_function(FORWARD), weights.precision.forward_context(weights.device):
            losses = weights.model(batch, ops, settings.smoothing, key, scale, settings.rdrop_alpha)
        weights.totals.add_(totals_of(batch, losses))
        with record_function(BACKWARD):
            weights.backward(losses.objective, last)
