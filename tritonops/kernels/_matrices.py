"""Tiling a batch of matrices that have a row for each box of one set and a column for each of another."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._math import cdiv

# Backward cuts long sums into chunks until about this many programs exist: enough to fill a large GPU. It is a
# constant, not a property of the device, so that the order of the sums depends on the shapes alone.
WANTED_PROGRAMS = 8192

# Kernel arguments not to specialise on: by value, and by alignment.
COUNTS_AND_BATCH_STRIDES = ["rows", "columns", "a_batch_stride", "b_batch_stride"]
BOX_LAYOUTS = ["a_boxes", "a_box_stride", "a_coordinate_stride", "b_boxes", "b_box_stride", "b_coordinate_stride"]


@triton.jit
def unravel_program(middle_size, inner_size) -> tuple[tl.tensor, ...]:
    """This program's place in a three-dimensional grid laid along axis 0, the only axis that may be long."""
    outer, inner = tl.program_id(0) // inner_size, tl.program_id(0) % inner_size
    return (outer // middle_size).to(tl.int64), (outer % middle_size).to(tl.int64), inner.to(tl.int64)


def column_chunks(row_programs: int, columns: int, tile_columns: int, min_tiles: int) -> tuple[int, int]:
    """The number of chunks into which backward cuts a row's sum, and the columns in each."""
    tiles_per_chunk = cdiv(cdiv(columns, tile_columns), cdiv(WANTED_PROGRAMS, row_programs))
    chunk_columns = max(tiles_per_chunk, min_tiles) * tile_columns
    return cdiv(columns, chunk_columns), chunk_columns


def with_strides(matrices: Tensor, batch: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """`matrices` broadcast to `batch`, with its batch, row and column strides. It is copied if one stride won't do."""
    if matrices.dim() == 2:
        return matrices, 0, matrices.stride(0), matrices.stride(1)
    flat = matrices.expand(*batch, -1, -1).flatten(0, -3)
    return flat, flat.stride(0), flat.stride(1), flat.stride(2)
