"""Two searches at a time on the CPU, each on half of the threads.

Between its matrix products, a search runs Python, on one core. In two lanes, one's Python runs
during the other's products.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from threading import Event
from typing import TypeVar

import torch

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
    shares = [threads // 2, threads - threads // 2]
    lanes = ThreadPoolExecutor(2, "lane", lambda: _take_threads(shares.pop()))
    pending: deque[Future[_Result]] = deque()
    try:
        for item in chain(first, rest):
            pending.append(lanes.submit(work, item, abandoned))
            if len(pending) > _MOST_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        lanes.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _take_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call copies the count that was last set anywhere.
    torch.set_num_threads(count)
