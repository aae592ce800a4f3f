"""How running out of memory shows on each device."""

import torch

# The CPU's allocator and XLA raise plain errors that only their text tells apart.
_SIGNS = ("can't allocate memory", "bad_alloc", "RESOURCE_EXHAUSTED", "Out of memory allocating")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError | ValueError) and any(s in str(error) for s in _SIGNS)
