"""Matrix products through c/matmul.c."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from seqtrain.backends.cpu.library import Library, floats


class _Matrix(Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_int64), ("column_stride", c_int64))


def matmul(library: Library, left: Tensor, right: Tensor, start: Tensor | None) -> Tensor:
    """start + left @ right, in fp32. `start` is a bias [N], or a sum [M, N] that is added to."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert len(right) == depth and (start is None or start.shape[-1] == columns)
    operands = [x if 1 in x.stride() else x.contiguous() for x in (left, right)]
    out = start if start is not None and start.dim() == 2 else floats(rows, columns)
    assert out.is_contiguous() and len(out) == rows
    library.call(
        "matmul",
        *(_Matrix(x.data_ptr(), *x.stride()) for x in operands),
        *(start, columns if out is start else 0, out, rows, depth, columns),
        torch.get_num_threads(),
    )
    return out
