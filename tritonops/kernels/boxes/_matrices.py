"""Tiling a batch of matrices that have a row for each box of one set and a column for each of another."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrices

PROGRAMS_PER_PROCESSOR = 64  # backward cuts long sums into chunks until about this many exist
MAX_TERMS = 128  # that a lane adds up in one chunk: more could round past the tolerance

# The strides that are worth a binary of their own when they are 1, in kernels of these parameters.
BOX_UNITS = ("first.column_stride", "second.column_stride")
GRADIENT_UNITS = (*BOX_UNITS, "grad.row_stride", "grad.column_stride")


@triton.jit
def unravel_program(middle_size, inner_size) -> tuple[tl.tensor, ...]:
    """This program's place in a three-dimensional grid laid along axis 0, the only axis that may be long."""
    outer, inner = tl.program_id(0) // inner_size, tl.program_id(0) % inner_size
    return (outer // middle_size).to(tl.int64), (outer % middle_size).to(tl.int64), inner.to(tl.int64)


@triton.jit
def row_starts(matrices, batch, row) -> tl.tensor:
    return matrices.data + (batch * matrices.batch_stride + row * matrices.row_stride)


def column_chunks(
    row_programs: int, columns: int, tile_columns: int, min_tiles: int, terms_per_tile: int = 1
) -> tuple[int, int]:
    """The number of chunks into which backward cuts a row's sum, and the columns in each."""
    wanted_chunks = cdiv(PROGRAMS_PER_PROCESSOR * tuning().processors, row_programs)
    tiles_per_chunk = cdiv(cdiv(columns, tile_columns), wanted_chunks)
    chunk_columns = min(max(tiles_per_chunk, min_tiles), MAX_TERMS // terms_per_tile) * tile_columns
    return cdiv(columns, chunk_columns), chunk_columns


def as_matrices(tensor: Tensor, batch: Sequence[int]) -> Matrices:
    """`tensor` broadcast to `batch`. It is copied if one batch stride won't do."""
    strides = tensor.stride()
    if len(strides) == 2:
        return Matrices(tensor, 0, *strides)
    if len(batch) == 1:
        return Matrices(tensor, 0 if tensor.shape[0] == 1 else strides[0], *strides[1:])
    flat = tensor.expand(*batch, -1, -1).flatten(0, -3)
    return Matrices(flat, *flat.stride())


def matrix_sizes(boxes1: Tensor, boxes2: Tensor) -> tuple[Sequence[int], int, int]:
    """The leading dimensions, rows and columns of the result for two sets of boxes."""
    *batch1, rows, _ = boxes1.shape
    *batch2, columns, _ = boxes2.shape
    if batch1 == batch2 or not (batch1 and batch2):
        return batch1 or batch2, rows, columns
    return np.broadcast_shapes(batch1, batch2), rows, columns  # several times quicker than torch's
