"""The device's memory. It can run out, and a pool of graphs keeps every block that it has used."""

import math
import weakref
from bisect import bisect_left, insort

import torch


class Pool:
    """The blocks of the graphs that share a handle. Blocks are neither split nor merged."""

    def __init__(self, memory):
        self.reserved, self._memory, self._free = 0, memory, []

    def take(self, size):
        """Return the size of the smallest free block that is large enough, or of a new one."""
        if (index := bisect_left(self._free, size)) < len(self._free):
            return self._free.pop(index)
        self.reserved += self._memory.take(size)
        return size

    def give_back(self, size):
        insort(self._free, size)

    def __del__(self):
        self._memory.give_back(self.reserved)


class Block:
    """It lives as long as any tensor that views it, and keeps its pool alive."""

    size = 0

    def __init__(self, owner, size):
        self._owner = owner
        self.size = owner.take(size)

    def __del__(self):
        if self.size:
            self._owner.give_back(self.size)


class Memory:
    """Outside a graph's pool, memory is reused perfectly."""

    def __init__(self):
        self.limit, self.reserved, self.peak = math.inf, 0, 0
        self.pool = None
        """The pool of the capture that is under way."""
        self._blocks = weakref.WeakValueDictionary()

    def block_of(self, held):
        storage = held.untyped_storage()
        if (block := self._blocks.get(storage._cdata)) is None:
            block = self._blocks[storage._cdata] = Block(self.pool or self, storage.nbytes())
        return block

    def take(self, size):
        if self.reserved + size > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        return size

    def give_back(self, size):
        self.reserved -= size


MEMORY = Memory()
