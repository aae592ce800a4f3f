"""Brings one worker's request, such as to stop, to all workers at the same step, with no barrier.

Hosts run ahead of their devices, each by its own number of steps. A worker that waited here for
another could keep that one in a collective for ever, so none does:

1. While nobody has a request, a step does not use the store.
2. A worker that has one, or whose heartbeat thread has seen one, posts the number of each step
   that it ends, and trains on.
3. Once all have posted, the step after the highest one posted is chosen.

No worker can pass that step. It goes on without a decision only if somebody had yet to post after
its own post, which the decision therefore includes.
"""

import json
from typing import Any

from torch.distributed import Store

from seqtrain.launch.rendezvous import append


class RequestChannel:
    """One worker's end. Requests are decided in rounds, which all workers count alike."""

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
        """Runs on another thread, with that thread's client."""
        current = self._round
        if store.check([_key(current, "posts")]):
            self._round_seen = current

    def _post(self, request: Any) -> tuple[int, list[Any]] | None:
        """Returns the chosen step and its requests, once all workers have posted."""
        store, current = self._store, self._round
        is_first, self._round_posted = self._round_posted < current, current
        append(store, _key(current, "posts"), json.dumps([self._step, request]) + "\n")
        if store.add(_key(current, "workers"), int(is_first)) < self._size:
            return None
        posts = [json.loads(line) for line in store.get(_key(current, "posts")).splitlines()]
        distinct = {json.dumps(value): value for _, value in posts if value is not None}
        proposal = json.dumps([max(step for step, _ in posts) + 1, list(distinct.values())])
        step, requests = json.loads(store.compare_set(_key(current, "decision"), "", proposal))
        if is_first:  # as all have posted in this round, all have left the last
            for name in ("posts", "workers", "decision"):
                store.delete_key(_key(current - 1, name))
        return step, requests


def _key(round_number: int, name: str) -> str:
    return f"requests/{round_number}/{name}"
