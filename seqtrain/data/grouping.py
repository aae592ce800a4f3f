"""The three ways to group pairs into batches.

They use only the lengths, as a [2, N] array of sources and targets.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from seqtrain.config.data import BatchOptions
from seqtrain.data.packing import pack
from seqtrain.data.shapes import Shape, aligned, costliest_shapes, covering_shapes, smallest_holding


class Layout(NamedTuple):
    """The batch and row of each pair in one epoch."""

    order: np.ndarray
    """The pairs' indices. Each batch is a slice of them."""
    spans: np.ndarray
    """The start and end of each batch in `order`, [batches, 2]."""
    shapes: np.ndarray
    """Each batch's rows, source length and target length, [batches, 3]."""
    rows: np.ndarray | None = None
    """The row of each pair of `order` within its batch. None means one pair per row."""

    def reordered(self, batches: np.ndarray) -> "Layout":
        return self._replace(spans=self.spans[batches], shapes=self.shapes[batches])


class Grouping(Protocol):
    name: str
    shapes: list[Shape]

    def layout(self, epoch: int | None) -> Layout:
        """Return a training epoch's batches, or the evaluation batches if `epoch` is None."""


class Dynamic:
    """fairseq's batches, which are cut once from the sorted pairs and shuffled each epoch."""

    name = "dynamic"

    def __init__(
        self, lengths: np.ndarray, order: np.ndarray, options: BatchOptions, seed: int
    ) -> None:
        """`order` breaks ties between pairs of equal lengths."""
        self._options, self._seed = options, seed
        order = _sorted_by(lengths[0], _sorted_by(lengths[1], order))
        lengths = lengths[:, order]
        starts = _batch_starts(lengths.max(axis=0), options)
        spans = _spans(starts, len(order))
        widths = np.maximum(np.maximum.reduceat(lengths, starts, axis=1), 1)
        self._layout = Layout(order, spans, np.column_stack([np.diff(spans), *widths]))
        self.shapes = costliest_shapes(self._layout.shapes)

    def pad_to_few_shapes(self, known: Sequence[Shape], *, lengths_vary: bool) -> None:
        """Use the `known` shapes, and add new ones only for batches that none of them holds."""
        sizes = self._layout.shapes
        new = covering_shapes(sizes[smallest_holding(known, sizes) < 0], self._options.max_shapes)
        if lengths_vary and not known:
            new = _with_headroom(new, self._options)
        self.shapes = [*known, *new]
        shapes = np.array(self.shapes, np.int64).reshape(-1, 3)
        self._layout = self._layout._replace(shapes=shapes[smallest_holding(self.shapes, sizes)])

    def layout(self, epoch: int | None) -> Layout:
        if epoch is None:
            return self._layout
        batches = fairseq_permutation(len(self._layout.spans), self._seed + epoch)
        return self._layout.reordered(batches)


class Buckets:
    """Each pair goes to the first shape that fits it, and each epoch regroups a shape's pairs."""

    name = "bucketed"

    def __init__(
        self, lengths: np.ndarray, indices: np.ndarray, shapes: list[Shape], seed: int
    ) -> None:
        self.shapes, self._seed = shapes, seed
        bucket = np.searchsorted([s.source_length for s in shapes], lengths.max(axis=0)[indices])
        self._members = [indices[bucket == index] for index in range(len(shapes))]

    def layout(self, epoch: int | None) -> Layout:
        members = self._members
        firsts = np.cumsum([0, *map(len, members)])
        starts = [np.arange(firsts[i], firsts[i + 1], s.rows) for i, s in enumerate(self.shapes)]
        spans = _spans(np.concatenate(starts), firsts[-1])
        shapes = np.repeat(self.shapes, [len(part) for part in starts], axis=0)
        if epoch is None:
            return Layout(np.concatenate(members), spans, shapes)
        rng = _generator(self._seed, epoch)
        order = np.concatenate([rng.permutation(indices) for indices in members])
        return Layout(order, spans, shapes).reordered(rng.permutation(len(spans)))


class Packed:
    """Several pairs share a row of the first shape that fits them. Each epoch packs them again."""

    name = "packed"

    def __init__(
        self, lengths: np.ndarray, indices: np.ndarray, shapes: list[Shape], seed: int
    ) -> None:
        self.shapes, self._seed, self._lengths = shapes, seed, lengths
        self._members = []
        for shape in shapes:
            fits = (lengths[:, indices] <= np.array(shape[1:])[:, None]).all(axis=0)
            self._members.append(indices[fits])
            indices = indices[~fits]

    def layout(self, epoch: int | None) -> Layout:
        generator = _generator(self._seed, epoch or 0)
        orders: list[np.ndarray] = []
        starts, shapes, rows = [], [], []
        for shape, members in zip(self.shapes, self._members, strict=True):
            packing = pack(self._lengths[:, members], shape[1:], generator)
            firsts = np.searchsorted(packing.rows, np.arange(0, packing.row_count, shape.rows))
            starts.append(firsts + sum(map(len, orders)))
            orders.append(members[packing.order])
            shapes.append(np.tile(shape, (len(firsts), 1)))
            rows.append(packing.rows % shape.rows)
        order = np.concatenate(orders)
        spans = _spans(np.concatenate(starts), len(order))
        layout = Layout(order, spans, np.concatenate(shapes), np.concatenate(rows))
        return layout.reordered(generator.permutation(len(spans))) if len(shapes) > 1 else layout


def fairseq_permutation(count: int, seed: int) -> np.ndarray:
    """Shuffle as fairseq does, with numpy's legacy generator, whose stream never changes."""
    return np.random.RandomState(seed % 2**32).permutation(count)


def _generator(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, epoch])


def _sorted_by(lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    keys = lengths[order]
    # With keys of 16 bits or fewer, numpy's stable sort takes linear time.
    keys = keys.astype(np.min_scalar_type(keys.max(initial=0)))
    return order[np.argsort(keys, kind="stable")]


def _spans(starts: np.ndarray, total: int) -> np.ndarray:
    return np.column_stack([starts, np.append(starts, total)[1:]])


def _batch_starts(widths: np.ndarray, options: BatchOptions) -> np.ndarray:
    """Give each batch as many pairs as the limits allow, rounded down to the required multiple."""
    most_rows = options.batch_size or len(widths)
    starts, start = [], 0
    while start < len(widths):
        rows = min(most_rows, len(widths) - start)
        if options.max_tokens:
            ahead = widths[start : start + min(rows, options.max_tokens // int(widths[start]))]
            padded_tokens = np.maximum.accumulate(ahead) * np.arange(1, len(ahead) + 1)
            # In evaluation, a pair that exceeds the limit by itself still gets a batch.
            rows = max(int(padded_tokens.searchsorted(options.max_tokens, side="right")), 1)
        starts.append(start)
        start += _to_multiple(rows, options)
    return np.array(starts, np.int64)


def _to_multiple(rows: int, options: BatchOptions) -> int:
    multiple = options.required_batch_size_multiple
    return rows if rows < multiple else rows - rows % multiple


def _with_headroom(shapes: list[Shape], options: BatchOptions) -> list[Shape]:
    """Enlarge the shapes so that they also fit the batches of other draws from the same lengths.

    Each shape gets the rows of any batch that is too long for the shape before it. Then only the
    two ends of the range can be exceeded, and they get a margin.
    """
    roomy: list[Shape] = []
    for shape in shapes:
        length = max(shape[1:]) if shape != shapes[-1] else aligned(max(shape[1:]) * 5 // 4)
        if roomy and options.max_tokens:
            rows = options.max_tokens // (roomy[-1].source_length + 1)
        else:
            rows = aligned(shape.rows * 5 // 4)
        rows = _to_multiple(min(rows, options.batch_size or rows), options)
        roomy.append(Shape(max(rows, shape.rows), length, length))
    return roomy
