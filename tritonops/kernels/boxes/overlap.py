"""IoU matrices and their gradients. The arithmetic of one pair is in `_pairs`; this module tiles it.

Every program is one warp, so none needs a barrier. A tile's long side lies along the matrix's contiguous dimension,
and each thread holds several boxes of both sets, so that a loaded box serves several pairs.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import Boxes, load_boxes
from tritonops.kernels.boxes._matrices import (
    BOX_UNITS,
    GRADIENT_UNITS,
    as_matrices,
    column_chunks,
    matrix_sizes,
    row_starts,
    unravel_program,
)
from tritonops.kernels.boxes._pairs import overlap, overlap_gradient
from tritonops.kernels.common.arithmetic import cdiv, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning

MIN_TILES_PER_CHUNK = 8


@kernel(threads=32, unit=BOX_UNITS, all_registers=True)
def box_overlap_kernel(
    first, second, out, rows, columns, eps: tl.float64,
    MEASURE: tl.constexpr, FORMAT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    batch, row_tile, column_tile = unravel_program(tl.cdiv(rows, TILE_ROWS), tl.cdiv(columns, TILE_COLUMNS))
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]

    a = _load(first, batch, tl.minimum(row, rows - 1), FORMAT, DTYPE)
    b = _load(second, batch, tl.minimum(column, columns - 1), FORMAT, DTYPE)
    result = overlap(a, b, rounded(eps, DTYPE), MEASURE)
    tl.store(out + (batch * rows + row) * columns + column, result, (row < rows) & (column < columns))


@kernel(threads=32, unit=GRADIENT_UNITS)
def box_overlap_backward_kernel(
    grad, first, second, sums, rows, columns, chunks, chunk_columns, eps: tl.float64,
    MEASURE: tl.constexpr, FORMAT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients of a tile of `first` over one chunk of `second`, into `sums` [batch, chunks, rows, 4]."""
    DTYPE: tl.constexpr = sums.dtype.element_ty
    batch, chunk, row_tile = unravel_program(chunks, tl.cdiv(rows, TILE_ROWS))
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    a = _load(first, batch, tl.minimum(row, rows - 1), FORMAT, DTYPE)
    grad_rows = row_starts(grad, batch, row)
    rounded_eps = rounded(eps, DTYPE)

    d_x1 = tl.zeros((TILE_ROWS, TILE_COLUMNS), DTYPE)
    d_y1, d_x2, d_y2 = d_x1, d_x1, d_x1
    start = chunk * chunk_columns
    end = tl.minimum(start + chunk_columns, columns)
    while start < end:
        column = start + tl.arange(0, TILE_COLUMNS)[None, :]
        b = _load(second, batch, tl.minimum(column, end - 1), FORMAT, DTYPE)
        upstream = tl.load(grad_rows + column * grad.column_stride, (row < rows) & (column < end), other=0)
        x1, y1, x2, y2 = overlap_gradient(a, b, upstream, rounded_eps, MEASURE)
        d_x1, d_y1, d_x2, d_y2 = d_x1 + x1, d_y1 + y1, d_x2 + x2, d_y2 + y2
        start += TILE_COLUMNS

    sums += ((batch * chunks + chunk) * rows + row) * 4
    _store_axis(sums, d_x1, d_x2, row < rows, FORMAT)
    _store_axis(sums + 1, d_y1, d_y2, row < rows, FORMAT)


@triton.jit
def _load(boxes, batch, index, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> Boxes:
    return load_boxes(row_starts(boxes, batch, index), boxes.column_stride, FORMAT, DTYPE)


@triton.jit
def _store_axis(sums, low_terms, high_terms, mask, FORMAT: tl.constexpr) -> None:
    """Sums the gradients of two opposite edges, and stores them as those of the format's two numbers for that axis."""
    d_low, d_high = tl.sum(low_terms, 1, keep_dims=True), tl.sum(high_terms, 1, keep_dims=True)
    if FORMAT == "xyxy":
        first, second = d_low, d_high
    elif FORMAT == "xywh":
        first, second = d_low + d_high, d_high
    else:
        first, second = d_low + d_high, 0.5 * (d_high - d_low)
    tl.store(sums, first, mask)
    tl.store(sums + 2, second, mask)


def box_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    batch, rows, columns = matrix_sizes(boxes1, boxes2)
    out = boxes1.new_empty(*batch, rows, columns, dtype=compute_dtype(boxes1, boxes2))
    settings = tuning()
    tile_rows, tile_columns = (settings.box_iou_rows, settings.box_iou_columns) if columns > 32 else (32, 8)
    if programs := math.prod(batch) * cdiv(rows, tile_rows) * cdiv(columns, tile_columns):
        box_overlap_kernel.launch(
            (programs,), as_matrices(boxes1, batch), as_matrices(boxes2, batch), out, rows, columns, eps,
            measure, fmt, tile_rows, tile_columns,
        )  # fmt: skip
    return out


def box_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    *batch, rows, columns = grad.shape
    if not grad.numel():
        return grad.new_zeros(*batch, rows, 4)
    tile_rows, tile_columns = (128, 2) if grad.stride(-2) == 1 else (8, 32)
    if measure == "complete":  # its gradient takes the most registers
        tile_rows //= 2
    row_programs = math.prod(batch) * cdiv(rows, tile_rows)
    chunks, chunk_columns = column_chunks(row_programs, columns, tile_columns, MIN_TILES_PER_CHUNK)
    sums = grad.new_empty(*batch, chunks, rows, 4)
    box_overlap_backward_kernel.launch(
        (row_programs * chunks,), as_matrices(grad, batch), as_matrices(boxes, batch), as_matrices(others, batch),
        sums, rows, columns, chunks, chunk_columns, eps, measure, fmt, tile_rows, tile_columns,
    )  # fmt: skip
    return sums.sum(-3) if chunks > 1 else sums.squeeze(-3)
