"""The shapes of a search whose step is replayed. Each costs a compilation or a capture."""

import numpy as np

_SHORTEST_SOURCE = 16
# A GPU needs about as long for the rest of a search of this many hypotheses as for one capture.
_HYPOTHESES_MULTIPLE = 256
# With so few hypotheses, a step takes the same time however many of them are dead.
_FEWEST_TO_SHRINK = 64
_STEPS_MULTIPLE, _MOST_FIRST_STEPS = 16, 64


def compiled_length(length: int) -> int:
    """Return the padded length of a side on XLA."""
    return max(_SHORTEST_SOURCE, _power_of_two(length))


def graph_rows(sentences: int, beam: int) -> int:
    """Return the rows of a CUDA graph for so many sentences."""
    multiple = _power_of_two(max(1, _HYPOTHESES_MULTIPLE // beam))
    return min(_power_of_two(sentences), sentences + -sentences % multiple)


def kept_rows(alive: np.ndarray, beam: int) -> np.ndarray:
    """Mark the live rows, and as many dead ones as fill their graph. Both are [B] bool."""
    count = int(alive.sum())
    rows = graph_rows(max(count, _FEWEST_TO_SHRINK // beam), beam)
    return np.asarray(alive | (np.cumsum(~alive) <= rows - count))


def first_steps(source_length: int) -> int:
    """Return the steps that a CUDA graph's caches hold at first. Each step reads all of them."""
    rounded = source_length + -source_length % _STEPS_MULTIPLE
    return min(rounded + _STEPS_MULTIPLE, _MOST_FIRST_STEPS)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
