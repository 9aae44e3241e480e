"""IoU matrices and their gradients. The arithmetic of one pair is in `_pairs`; this module tiles it.

Every program is one warp, so none needs a barrier. A tile's long side lies along the matrix's contiguous dimension,
and each thread holds several boxes of both sets, so that a loaded box serves several pairs.
"""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._math import cdiv, rounded
from tritonops.kernels._matrices import (
    BOX_LAYOUTS,
    COUNTS_AND_BATCH_STRIDES,
    column_chunks,
    unravel_program,
    with_strides,
)
from tritonops.kernels._pairs import overlap, overlap_gradient
from tritonops.kernels.boxes import load_boxes

MIN_TILES_PER_CHUNK = 8


@triton.jit(do_not_specialize=COUNTS_AND_BATCH_STRIDES, do_not_specialize_on_alignment=BOX_LAYOUTS)
def box_overlap_kernel(
    a_boxes, a_batch_stride, a_box_stride, a_coordinate_stride,
    b_boxes, b_batch_stride, b_box_stride, b_coordinate_stride,
    out, rows, columns, eps: tl.float64,
    MEASURE: tl.constexpr, FORMAT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    batch, row_tile, column_tile = unravel_program(tl.cdiv(rows, TILE_ROWS), tl.cdiv(columns, TILE_COLUMNS))
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]

    a_boxes += batch * a_batch_stride + tl.minimum(row, rows - 1) * a_box_stride
    b_boxes += batch * b_batch_stride + tl.minimum(column, columns - 1) * b_box_stride
    a = load_boxes(a_boxes, a_coordinate_stride, FORMAT, DTYPE)
    b = load_boxes(b_boxes, b_coordinate_stride, FORMAT, DTYPE)
    result = overlap(a, b, rounded(eps, DTYPE), MEASURE)
    tl.store(out + (batch * rows + row) * columns + column, result, (row < rows) & (column < columns))


@triton.jit(
    do_not_specialize=[*COUNTS_AND_BATCH_STRIDES, "grad_batch_stride", "chunks", "chunk_columns"],
    do_not_specialize_on_alignment=[*BOX_LAYOUTS, "grad", "grad_row_stride", "grad_column_stride"],
)
def box_overlap_backward_kernel(
    grad, grad_batch_stride, grad_row_stride, grad_column_stride,
    a_boxes, a_batch_stride, a_box_stride, a_coordinate_stride,
    b_boxes, b_batch_stride, b_box_stride, b_coordinate_stride,
    sums, rows, columns, chunks, chunk_columns, eps: tl.float64,
    MEASURE: tl.constexpr, FORMAT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients of a tile of `a_boxes` over one chunk of `b_boxes`, into `sums` [batch, chunks, rows, 4]."""
    DTYPE: tl.constexpr = sums.dtype.element_ty
    batch, chunk, row_tile = unravel_program(chunks, tl.cdiv(rows, TILE_ROWS))
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    a_boxes += batch * a_batch_stride + tl.minimum(row, rows - 1) * a_box_stride
    b_boxes += batch * b_batch_stride
    grad += batch * grad_batch_stride + row * grad_row_stride
    a = load_boxes(a_boxes, a_coordinate_stride, FORMAT, DTYPE)
    rounded_eps = rounded(eps, DTYPE)

    d_x1 = tl.zeros((TILE_ROWS, TILE_COLUMNS), DTYPE)
    d_y1, d_x2, d_y2 = d_x1, d_x1, d_x1
    start = chunk * chunk_columns
    end = tl.minimum(start + chunk_columns, columns)
    while start < end:
        column = start + tl.arange(0, TILE_COLUMNS)[None, :]
        b = load_boxes(b_boxes + tl.minimum(column, end - 1) * b_box_stride, b_coordinate_stride, FORMAT, DTYPE)
        upstream = tl.load(grad + column * grad_column_stride, (row < rows) & (column < end), other=0)
        x1, y1, x2, y2 = overlap_gradient(a, b, upstream, rounded_eps, MEASURE)
        d_x1, d_y1, d_x2, d_y2 = d_x1 + x1, d_y1 + y1, d_x2 + x2, d_y2 + y2
        start += TILE_COLUMNS

    sums += ((batch * chunks + chunk) * rows + row) * 4
    _store_axis(sums, d_x1, d_x2, row < rows, FORMAT)
    _store_axis(sums + 1, d_y1, d_y2, row < rows, FORMAT)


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
    batch = np.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2])  # several times quicker than torch's
    rows, columns = boxes1.shape[-2], boxes2.shape[-2]
    out = boxes1.new_empty(*batch, rows, columns, dtype=compute_dtype(boxes1, boxes2))
    if out.numel():
        tile_rows, tile_columns = (8, 128) if columns > 32 else (32, 8)
        programs = math.prod(batch) * cdiv(rows, tile_rows) * cdiv(columns, tile_columns)
        box_overlap_kernel[(programs,)](
            *with_strides(boxes1, batch), *with_strides(boxes2, batch), out, rows, columns, eps,
            measure, fmt, tile_rows, tile_columns, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return out


def box_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    *batch, rows, columns = grad.shape
    if not grad.numel():
        return grad.new_zeros(*batch, rows, 4)
    tile_rows, tile_columns = (128, 2) if grad.stride(-2) == 1 else (8, 32)
    row_programs = math.prod(batch) * cdiv(rows, tile_rows)
    chunks, chunk_columns = column_chunks(row_programs, columns, tile_columns, MIN_TILES_PER_CHUNK)
    sums = grad.new_empty(*batch, chunks, rows, 4)
    box_overlap_backward_kernel[(row_programs * chunks,)](
        *with_strides(grad, batch), *with_strides(boxes, batch), *with_strides(others, batch),
        sums, rows, columns, chunks, chunk_columns, eps,
        measure, fmt, tile_rows, tile_columns, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return sums.sum(-3) if chunks > 1 else sums.squeeze(-3)
