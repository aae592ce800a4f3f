"""Two searches at a time on the CPU, each on half of the threads.

Between its matrix products, a search runs Python, on one core. In two lanes, one's Python runs
during the other's products.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, islice
from threading import Barrier, Event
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
