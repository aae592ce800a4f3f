"""Runs the search on batches of sources, in the shapes and on the threads that suit the backend.

Between its matrix products, a search runs Python, on one core. In two lanes, one's Python runs
during the other's products.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from threading import Barrier, Event
from typing import TypeVar

import torch

from seqtrain.backends.base import Backend, is_out_of_memory
from seqtrain.config.search import SearchOptions
from seqtrain.data.dictionary import EOS
from seqtrain.decode.beams import Hypothesis, Request
from seqtrain.decode.ensemble import Ensemble
from seqtrain.decode.search import search
from seqtrain.decode.text import Source
from seqtrain.errors import RunError
from seqtrain.model.transformer import Transformer

_SHORTEST_FIXED_SOURCE = 16
# More at a time would gain nothing, and push each other's keys out of the processor's cache.
_SENTENCES_A_THREAD = 200

_Task = tuple[Source, Request]
Decoded = tuple[Source, list[Hypothesis]]
"""A source with its n best."""


@dataclass
class SequenceGenerator:
    """Models on the backend's device, whose weights stay as they are.

    One of the two limits on a batch must be set.
    """

    models: Sequence[Transformer]
    options: SearchOptions
    backend: Backend
    max_tokens: int | None
    batch_size: int | None

    def __post_init__(self) -> None:
        weights = (model.bind(self.backend.ops).output_weight for model in self.models)
        self._projections = [self.backend.ops.projection(weight) for weight in weights]

    def decode_batches(self, batches: Iterable[Sequence[Source]]) -> Iterator[Decoded]:
        """As in fairseq, --max-len-a counts a batch's longest source."""
        return self._decode_all(map(self._under_one_limit, batches))

    def decode_each(self, sources: Sequence[Source]) -> Iterator[Decoded]:
        """A source's result does not depend on the other sources. The longest come first."""
        return self._decode_all(self._by_length(sources))

    def _under_one_limit(self, batch: Sequence[Source]) -> list[_Task]:
        longest = max(len(source.ids) for source in batch)
        return [self._task(source, longest) for source in batch]

    def _by_length(self, sources: Sequence[Source]) -> Iterator[list[_Task]]:
        ranked = sorted(sources, key=lambda source: -len(source.ids))
        start = 0
        while start < len(ranked):
            batch = ranked[start : start + self._rows_for(len(ranked[start].ids))]
            yield [self._task(source, len(source.ids)) for source in batch]
            start += len(batch)

    def _task(self, source: Source, counted_length: int) -> _Task:
        return source, Request(source.number, self._longest_for(counted_length), source.prefix)

    def _decode_all(self, batches: Iterable[list[_Task]]) -> Iterator[Decoded]:
        if self.backend.device.type == "cpu" and not self.backend.traces:
            most = _SENTENCES_A_THREAD * max(1, torch.get_num_threads() // 2)
            parts = (part for batch in batches for part in _even_parts(batch, most))
            results = in_two_lanes(self._decode, parts)
        else:
            results = (self._decode(batch) for batch in batches)
        with closing(results):
            for decoded in results:
                yield from decoded

    def _longest_for(self, source_length: int) -> int:
        positions = min(model.options.max_target_positions for model in self.models)
        return self.options.longest_translation(source_length, positions)

    def _rows_for(self, source_length: int) -> int:
        slots = source_length
        if self.backend.traces:
            # Here the cache is as long as a translation can get, so that counts too.
            slots = max(_fixed_length(slots), self._longest_for(_fixed_length(slots)) + 1)
        limits = [self.batch_size, self.max_tokens and max(1, self.max_tokens // slots)]
        return min(limit for limit in limits if limit)

    def _decode(self, tasks: list[_Task], abandoned: Event | None = None) -> list[Decoded]:
        sources, requests = [source for source, _ in tasks], [request for _, request in tasks]
        length = max(len(source.ids) for source in sources)
        try:
            if self.backend.traces:
                found = list(self._search_in_fixed_shapes(sources, requests, length))
            else:
                found = self._search(sources, requests, length, abandoned)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"decoding {len(sources):,} sentence(s) of up to {length:,} tokens with a beam of "
                f"{self.options.beam:,} ran out of memory.",
                "Lower --max-tokens, --batch-size or the beam.",
            ) from None
        decoded = list(zip(sources, found, strict=True))
        for source, hypotheses in decoded:
            if not hypotheses:
                raise RunError(
                    f"no translation of sentence {source.number + 1} has a finite score.",
                    "The weights may have diverged, or overflow in fp16; or the search flags "
                    "ban every token.",
                )
        return [(source, hypotheses[: self.options.nbest]) for source, hypotheses in decoded]

    def _search_in_fixed_shapes(
        self, sources: Sequence[Source], requests: list[Request], length: int
    ) -> Iterator[list[Hypothesis]]:
        """One shape for each power of two of the source length. Filler rows end at once."""
        rows = self._rows_for(length)
        filler = dataclasses.replace(sources[0], ids=[EOS], words=sources[0].words and [])
        for start in range(0, len(sources), rows):
            real = sources[start : start + rows]
            missing = rows - len(real)
            found = self._search(
                [*real, *[filler] * missing],
                [*requests[start : start + rows], *[Request(0, longest=0)] * missing],
                _fixed_length(length),
            )
            yield from found[: len(real)]

    def _search(
        self,
        sources: Sequence[Source],
        requests: list[Request],
        length: int,
        abandoned: Event | None = None,
    ) -> list[list[Hypothesis]]:
        most_steps = self._longest_for(length) + 1
        models, options, backend = self.models, self.options, self.backend
        # Inference mode makes each operation cheaper, but XLA cannot trace under it.
        with torch.no_grad() if backend.traces else torch.inference_mode():
            steps = Ensemble(
                models, self._projections, sources, length, most_steps, options, backend
            )
            backend.mark_step()  # so that the first step is the same graph as the others
            return search(steps, requests, options, backend, abandoned)


def _even_parts(batch: list[_Task], most: int) -> list[list[_Task]]:
    size = math.ceil(len(batch) / math.ceil(len(batch) / most))
    return [batch[start : start + size] for start in range(0, len(batch), size)]


def _fixed_length(length: int) -> int:
    return max(_SHORTEST_FIXED_SOURCE, 1 << (length - 1).bit_length())


_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# So that a slow item does not leave the other lane idle.
_MOST_AHEAD = 8


def in_two_lanes(
    work: Callable[[_Item, Event], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """The results, in order. The event tells `work` that nobody waits for it any more."""
    threads, abandoned, rest = torch.get_num_threads(), Event(), iter(items)
    first = list(islice(rest, 2))
    if threads < 2 or len(first) < 2 or torch.is_autocast_enabled("cpu"):  # it holds for one thread
        yield from (work(item, abandoned) for item in chain(first, rest))
        return
    lanes = _start_lanes(threads)
    pending: deque[Future[_Result]] = deque()
    try:
        for item in chain(first, rest):
            pending.append(lanes.submit(work, item, abandoned))
            if len(pending) > _MOST_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        lanes.shutdown(wait=False, cancel_futures=True)  # first, or a freed lane takes another item
        abandoned.set()
        lanes.shutdown()


def _start_lanes(threads: int) -> ThreadPoolExecutor:
    """Their shares are equal, so that a result does not depend on which lane was free."""
    lanes, both = ThreadPoolExecutor(2, "lane"), Barrier(2)

    def take_share() -> None:
        torch.get_num_threads()  # A thread's first call would undo the next line.
        torch.set_num_threads(threads // 2)
        both.wait()

    wait([lanes.submit(take_share) for _ in range(2)])
    torch.set_num_threads(threads)  # New threads start with the count that was set last.
    return lanes
