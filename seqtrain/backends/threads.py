"""Data parallelism inside one CPU worker: two threads, each with half of a batch's rows.

torch splits every operation among its threads, which then wait for each other. A small model has a
thousand short operations per update, and on a busy machine each wait can last a whole time slice.
Two threads that each run the whole pass on their own rows wait only a few times per update.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import torch

from seqtrain.config.optim import CROSS_ENTROPIES
from seqtrain.config.train import TrainConfig
from seqtrain.data.batch import Batch, split_rows
from seqtrain.model.embeddings import Embedding
from seqtrain.model.transformer import Transformer
from seqtrain.ops.cpu.hardware import use_threads
from seqtrain.optim.parameters import Group, Parameters
from seqtrain.optim.precision import Precision

# A larger model's operations are long, and a second copy of its gradients would cost much memory.
_MOST_PARAMETERS = 16_000_000


def suits_two_threads(cfg: TrainConfig, model: Transformer) -> bool:
    """A plug-in's criterion may not be thread-safe, and a probe would hook only one replica."""
    is_small = sum(parameter.numel() for parameter in model.parameters()) <= _MOST_PARAMETERS
    is_dense = not any(isinstance(m, Embedding) and m.sparse for m in model.modules())
    is_plain = cfg.criterion.criterion in CROSS_ENTROPIES and cfg.probe.probe_layers is None
    halves = torch.get_num_threads() % 2 == 0
    return halves and is_small and is_dense and is_plain and not cfg.speed.compile


class ThreadParallel(Parameters):
    """The second thread has a replica of the model, with shared weights but its own gradients.

    Sums are therefore taken in a fixed order, and results do not depend on which thread is faster.
    """

    def __init__(
        self,
        model: Transformer,
        precision: Precision,
        device: torch.device,
        num_sums: int,
        *,
        validation_decodes: bool,
    ) -> None:
        shared = {id(part): part for part in (model.ops, model.vocabulary)}
        replica = copy.deepcopy(model, shared)
        super().__init__(model, precision, device, num_sums)
        self._replica = Parameters(replica, precision, device, num_sums)
        for weight, original in zip(replica.parameters(), model.parameters(), strict=True):
            weight.data = original.data
        self._threads, self._validation_decodes = torch.get_num_threads(), validation_decodes
        self._helper: ThreadPoolExecutor | None = None

    @contextmanager
    def training(self) -> Iterator[None]:
        half = self._threads // 2
        with ThreadPoolExecutor(1, "train") as self._helper:
            self._helper.submit(use_threads, half).result()
            use_threads(half)
            try:
                yield
            finally:
                self._helper = None
                use_threads(self._threads)

    @contextmanager
    def whole_model(self) -> Iterator[Transformer]:
        """Restore all threads if validation decodes, because the search divides them up itself."""
        if not self._validation_decodes:
            yield self.model
            return
        before = torch.get_num_threads()
        use_threads(self._threads)
        try:
            yield self.model
        finally:
            use_threads(before)

    def share_rows(self, add: Callable[[Parameters, Batch], None], batch: Batch) -> None:
        if batch.shape.rows == 1:
            add(self, batch)
            return
        first, second = split_rows(batch)
        self._in_parallel(partial(add, self, first), partial(add, self._replica, second))

    def share_groups(self, step: Callable[[Group], None], groups: Sequence[Group]) -> None:
        halves = iter([half for group in groups for half in (group[::2], group[1::2]) if half])

        @torch.no_grad()
        def take_turns() -> None:
            for half in halves:  # The iterator is shared, so the free thread takes the next half.
                step(half)

        self._in_parallel(take_turns, take_turns)

    def all_reduce(self) -> None:
        self.sums.add_(self._replica.sums)
        for buffer, other in zip(self.buffers, self._replica.buffers, strict=True):
            buffer.grad.add_(other.grad)

    def zero_grad(self) -> None:
        self._in_parallel(super().zero_grad, self._replica.zero_grad)

    def _in_parallel(self, on_caller: Callable[[], None], on_helper: Callable[[], None]) -> None:
        """Run one function on each thread. Outside `training`, run them one after the other."""
        if self._helper is None:
            on_caller()
            on_helper()
            return
        other = self._helper.submit(on_helper)
        try:
            on_caller()
        finally:
            wait([other])  # After an error, the helper must not keep adding to the gradients.
        other.result()
