"""Delivers a worker's request, such as to stop, to all workers at the same step.

Each host runs ahead of its device by some steps. If one worker waited here for another, it could
leave the other stuck in a collective for ever. So the protocol has no barrier:

1. While nobody has a request, a step does not use the store.
2. A worker that has one, or whose heartbeat thread has seen one, posts the number of each step
   that it finishes, and keeps training.
3. Once all workers have posted, they choose the step after the highest one posted.

No worker can miss that step. A worker continues without a decision only while another has not yet
posted, so the decision takes its latest post into account.
"""

import json
from typing import Any

from torch.distributed import Store

from seqtrain.launch.rendezvous import append


class RequestChannel:
    """One worker's side of the protocol. Each decision ends a round on all workers."""

    def __init__(self, store: Store, size: int) -> None:
        self._store, self._size = store, size
        self._step, self._round = 0, 0
        self._round_seen = self._round_posted = -1
        self._decision: tuple[int, list[Any]] | None = None

    def poll(self, request: Any) -> list[Any]:
        self._step += 1
        is_open = self._round in (self._round_seen, self._round_posted)
        if self._decision is None and (is_open or request is not None):
            self._decision = self._post(request)
        if self._decision is None or self._step < self._decision[0]:
            return []
        (_, requests), self._decision = self._decision, None
        self._round += 1
        return requests

    def look_for_requests(self, store: Store) -> None:
        """The heartbeat's thread calls this, with its own client of the store."""
        current = self._round
        if store.check([_key(current, "posts")]):
            self._round_seen = current

    def _post(self, request: Any) -> tuple[int, list[Any]] | None:
        """Post this step. Once all workers have posted, return the chosen step and its requests."""
        store, current = self._store, self._round
        is_first, self._round_posted = self._round_posted < current, current
        append(store, _key(current, "posts"), json.dumps([self._step, request]) + "\n")
        if store.add(_key(current, "workers"), int(is_first)) < self._size:
            return None
        posts = [json.loads(line) for line in store.get(_key(current, "posts")).splitlines()]
        distinct = {json.dumps(value): value for _, value in posts if value is not None}
        proposal = json.dumps([max(step for step, _ in posts) + 1, list(distinct.values())])
        step, requests = json.loads(store.compare_set(_key(current, "decision"), "", proposal))
        if is_first:  # All workers have posted in this round, so none needs the previous one.
            for name in ("posts", "workers", "decision"):
                store.delete_key(_key(current - 1, name))
        return step, requests


def _key(round_number: int, name: str) -> str:
    return f"requests/{round_number}/{name}"
