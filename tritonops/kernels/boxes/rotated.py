"""The overlap of rotated boxes, for all pairs or row by row. The arithmetic of one pair is in `_rectangles`.

A pair costs a few hundred instructions, and most pairs of a matrix are nowhere near each other. So a program is one
warp in which each lane prepares one box of either set, sine and cosine included. A lane first compares upright hulls,
which gives it a word with a bit for each box that its own may touch. Then every lane takes its next set bit at once and
gets that box from the lane that holds it. The warp makes as many rounds as its busiest lane has bits, not one for each
box.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._matrices import (
    BOX_UNITS,
    GRADIENT_UNITS,
    as_matrices,
    column_chunks,
    matrix_sizes,
    row_starts,
    unravel_program,
)
from tritonops.kernels.boxes._rectangles import (
    Rectangles,
    hulls_meet,
    load_rectangles,
    overlap,
    overlap_gradient,
    store_gradient,
)
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrices, Matrix

LANES = tl.constexpr(32)  # as many as a word has bits
PAIRS_PER_PROGRAM = tl.constexpr(128)


@kernel(threads=32, unit=BOX_UNITS)
def rotated_overlap_kernel(first, second, out, rows, columns, OVER: tl.constexpr, FORMAT: tl.constexpr) -> None:
    """A lane owns a column of the tile."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    batch, row_tile, column_tile = unravel_program(tl.cdiv(rows, LANES), tl.cdiv(columns, LANES))
    lanes, first_row = tl.arange(0, LANES), row_tile * LANES
    column = column_tile * LANES + lanes
    a, a_hull = _load(first, batch, tl.minimum(first_row + lanes, rows - 1), FORMAT, DTYPE)
    b, b_hull = _load(second, batch, tl.minimum(column, columns - 1), FORMAT, DTYPE)

    out += (batch * rows + first_row) * columns + column
    inside = column < columns
    pending = tl.where(inside, meeting_bits(b_hull, a_hull, rows - first_row, out, columns, inside), 0)
    while tl.max(pending) != 0:
        row = lowest_bit(pending)
        tl.store(out + row.to(tl.int64) * columns, overlap(from_lane(a, row), b, OVER), pending != 0)
        pending &= pending - 1


@kernel(threads=32, unit=GRADIENT_UNITS)
def rotated_overlap_backward_kernel(
    grad, first, second, sums, rows, columns, chunks, chunk_columns,
    OVER: tl.constexpr, FORMAT: tl.constexpr, NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """A lane owns a row, and sums its gradient over one chunk of columns into `sums` [batch, chunks, rows, NUMBERS]."""
    DTYPE: tl.constexpr = sums.dtype.element_ty
    batch, chunk, row_tile = unravel_program(chunks, tl.cdiv(rows, LANES))
    lanes = tl.arange(0, LANES)
    row = row_tile * LANES + lanes
    a_boxes, grad_rows = row_starts(first, batch, tl.minimum(row, rows - 1)), row_starts(grad, batch, row)
    a, a_hull = load_rectangles(a_boxes, first.column_stride, None, FORMAT, DTYPE)

    zero = tl.zeros((LANES,), DTYPE)
    total = zero, zero, zero, zero, zero
    start = chunk * chunk_columns
    end = tl.minimum(start + chunk_columns, columns)
    while start < end:
        b, b_hull = _load(second, batch, tl.minimum(start + lanes, end - 1), FORMAT, DTYPE)
        pending = meeting_bits(a_hull, b_hull, end - start, None, None, None)
        while tl.max(pending) != 0:
            column = lowest_bit(pending)
            upstream = tl.load(grad_rows + (start + column) * grad.column_stride, (pending != 0) & (row < rows), 0)
            total = _added(total, overlap_gradient(a, from_lane(b, column), upstream, OVER), pending != 0)
            pending &= pending - 1
        start += LANES
    sums += ((batch * chunks + chunk) * rows + row) * NUMBERS
    store_gradient(sums, row < rows, total, a, a_boxes, first.column_stride, FORMAT)


@kernel(unit=BOX_UNITS)
def paired_rotated_overlap_kernel(
    grad, first, second, out, pairs, rows, OVER: tl.constexpr, FORMAT: tl.constexpr, NUMBERS: tl.constexpr
) -> None:
    """Stores each pair's overlap or, given `grad`, the gradient of its first box."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    pair = tl.program_id(0).to(tl.int64) * PAIRS_PER_PROGRAM + tl.arange(0, PAIRS_PER_PROGRAM)
    batch, row = tl.minimum(pair, pairs - 1) // rows, tl.minimum(pair, pairs - 1) % rows
    a_boxes = row_starts(first, batch, row)
    a, _ = load_rectangles(a_boxes, first.column_stride, None, FORMAT, DTYPE)
    b, _ = _load(second, batch, row, FORMAT, DTYPE)
    if grad is None:
        tl.store(out + pair, overlap(a, b, OVER), pair < pairs)
    else:
        upstream = tl.load(grad.data + batch * grad.row_stride + row * grad.column_stride)
        gradient = overlap_gradient(a, b, upstream, OVER)
        store_gradient(out + pair * NUMBERS, pair < pairs, gradient, a, a_boxes, first.column_stride, FORMAT)


@triton.jit
def _load(boxes, batch, index, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tuple:
    return load_rectangles(row_starts(boxes, batch, index), boxes.column_stride, None, FORMAT, DTYPE)


@triton.jit
def meeting_bits(hull, others, count, out, pitch, mask) -> tl.tensor:
    """Bit i says that this lane's `hull` meets the `others` of lane i < `count`. If not, `out[i * pitch]` gets a 0."""
    word = tl.zeros((LANES,), tl.uint32)
    lane, end = 0, tl.minimum(count, LANES).to(tl.int32)
    while lane < end:
        index = tl.full((LANES,), lane, tl.int32)
        x1, y1 = tl.gather(others[0], index, 0), tl.gather(others[1], index, 0)
        meet = hulls_meet(hull, (x1, y1, tl.gather(others[2], index, 0), tl.gather(others[3], index, 0)))
        word |= meet.to(tl.uint32) << index.to(tl.uint32)
        if out is not None:
            tl.store(out, 0, mask & ~meet)
            out += pitch
        lane += 1
    return word


@triton.jit
def from_lane(boxes, lane) -> Rectangles:
    """Within a warp, a gather is a shuffle."""
    return Rectangles(
        tl.gather(boxes.x, lane, 0),
        tl.gather(boxes.y, lane, 0),
        tl.gather(boxes.cos, lane, 0),
        tl.gather(boxes.sin, lane, 0),
        tl.gather(boxes.half_width, lane, 0),
        tl.gather(boxes.half_height, lane, 0),
    )


@triton.jit
def _added(totals, terms, mask) -> tuple[tl.tensor, ...]:
    return (
        tl.where(mask, totals[0] + terms[0], totals[0]),
        tl.where(mask, totals[1] + terms[1], totals[1]),
        tl.where(mask, totals[2] + terms[2], totals[2]),
        tl.where(mask, totals[3] + terms[3], totals[3]),
        tl.where(mask, totals[4] + terms[4], totals[4]),
    )


def rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    batch, rows, columns = matrix_sizes(boxes1, boxes2)
    out = boxes1.new_empty(*batch, rows, columns, dtype=compute_dtype(boxes1, boxes2))
    if programs := math.prod(batch) * cdiv(rows, LANES.value) * cdiv(columns, LANES.value):
        rotated_overlap_kernel.launch(
            (programs,), as_matrices(boxes1, batch), as_matrices(boxes2, batch), out, rows, columns, over, fmt
        )
    return out


def rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    (*batch, rows, columns), numbers = grad.shape, boxes.shape[-1]
    if not grad.numel():
        return grad.new_zeros(*batch, rows, numbers)
    row_programs = math.prod(batch) * cdiv(rows, LANES.value)
    chunks, chunk_columns = column_chunks(row_programs, columns, LANES.value, min_tiles=1, terms_per_tile=LANES.value)
    sums = grad.new_empty(*batch, chunks, rows, numbers)
    rotated_overlap_backward_kernel.launch(
        (row_programs * chunks,), as_matrices(grad, batch), as_matrices(boxes, batch), as_matrices(others, batch),
        sums, rows, columns, chunks, chunk_columns, over, fmt, numbers,
    )  # fmt: skip
    return sums.sum(-3) if chunks > 1 else sums.squeeze(-3)


def paired_rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    out = boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))
    return _fill_pairs(out, None, boxes1, boxes2, over, fmt)


def paired_rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    return _fill_pairs(grad.new_empty(boxes.shape), grad, boxes, others, over, fmt)


def _fill_pairs(out: Tensor, grad: Tensor | None, boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    images, rows, numbers = boxes1.shape
    if pairs := images * rows:
        paired_rotated_overlap_kernel.launch(
            (cdiv(pairs, PAIRS_PER_PROGRAM.value),), None if grad is None else Matrix(grad, *grad.stride()),
            Matrices(boxes1, *boxes1.stride()), Matrices(boxes2, *boxes2.stride()), out, pairs, rows,
            over, fmt, numbers,
        )  # fmt: skip
    return out
