"""Deals an epoch's batches to workers and updates, and prepares them ahead of the device."""

from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from seqtrain.data.batch import Batch, Shape, filler
from seqtrain.data.sampler import EpochBatches


class Step(NamedTuple):
    batches: list[list[Batch]]
    """Round by round, one batch for each rank. Every worker has as many rounds."""
    end: int
    """The position in the plan after this step."""


def load_steps(
    plan: EpochBatches, *, start: int, world_size: int, ranks: range, update_freq: int, ahead: int
) -> Generator[Step, None, None]:
    """Each step takes the plan's next `world_size * update_freq` batches, dealt round-robin.

    Several `ranks` run as one program, so each of their rounds has one shape: a step that mixes
    shapes is dealt shape by shape, and may then have more than `update_freq` rounds.
    """
    stride = world_size * update_freq

    def prepare(first: int) -> Step:
        taken = range(first, min(first + stride, len(plan)))
        groups = _by_shape(plan, taken) if len(ranks) > 1 else [taken]
        rounds = [g[i : i + world_size] for g in groups for i in range(0, len(g), world_size)]
        return Step([_deal(plan, indices, ranks) for indices in rounds], taken.stop)

    thread = ThreadPoolExecutor(1, thread_name_prefix="batches")
    coming: deque[Future[Step]] = deque()
    try:
        for first in range(start, len(plan), stride):
            coming.append(thread.submit(prepare, first))
            if len(coming) > ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        thread.shutdown(cancel_futures=True)


def _by_shape(plan: EpochBatches, indices: range) -> Sequence[Sequence[int]]:
    groups: dict[Shape, list[int]] = defaultdict(list)
    for index in indices:
        groups[plan.shape(index)].append(index)
    return list(groups.values())


def _deal(plan: EpochBatches, indices: Sequence[int], ranks: range) -> list[Batch]:
    return [
        plan.batch(indices[rank]) if rank < len(indices) else filler(plan.shape(indices[0]))
        for rank in ranks
    ]
