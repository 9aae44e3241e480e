"""Quadrilaterals against each other and against points. Only pairs whose hulls meet are intersected."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._matrices import unravel_program
from tritonops.kernels.boxes._quadrilaterals import hull_of, load_numbers, quadrilateral_overlap, widened
from tritonops.kernels.boxes._rectangles import hulls_meet
from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.bits import low_bits, lowest_bit, popcount
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

ROWS, LANES = tl.constexpr(16), tl.constexpr(32)  # of a warp's tile
POINTS = LANES  # a lane loads one, and a word has a bit for each


@kernel(threads=32)
def quadrilateral_overlap_kernel(out, first, second, rows, columns, over_first, aligned) -> None:
    """A lane finds the rows whose hulls meet its column's, and then all lanes share those pairs out evenly.

    If `aligned` there is one row, in which each column has its own partner.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    _, row_tile, column_tile = unravel_program(tl.cdiv(rows, ROWS), tl.cdiv(columns, LANES))
    lane, first_row, first_column = tl.arange(0, LANES), row_tile * ROWS, column_tile * LANES
    out += first_row * columns + first_column
    inside = first_column + lane < columns
    meeting = inside.to(tl.uint32)
    if aligned == 0:
        x1, y1, x2, y2 = hull_of(_load(first, first_row + lane, first_row + lane < rows, DTYPE))
        hull = hull_of(_load(second, first_column + lane, inside, DTYPE))
        meeting = tl.zeros_like(meeting)
        bit = 0
        while bit < tl.minimum(rows - first_row, ROWS):
            at = tl.zeros_like(lane) + bit
            meet = hulls_meet(
                (tl.gather(x1, at, 0), tl.gather(y1, at, 0), tl.gather(x2, at, 0), tl.gather(y2, at, 0)), hull
            )
            tl.store(out + at.to(tl.int64) * columns + lane, 0, inside & ~meet)
            meeting |= tl.where(inside & meet, 1 << at, 0).to(tl.uint32)
            bit += 1

    counts = popcount(meeting)
    before, pairs, done = tl.cumsum(counts, 0) - counts, tl.sum(counts), 0
    while done < pairs:
        live = lane + done < pairs
        row, column = _set_bit(meeting, before, lane + done)
        a = _load(first, tl.where(aligned != 0, first_column + column, first_row + row), live, DTYPE)
        overlap = quadrilateral_overlap(
            widened(a), widened(_load(second, first_column + column, live, DTYPE)), over_first
        )
        tl.store(out + row.to(tl.int64) * columns + column, overlap, live)
        done += LANES


@triton.jit
def _load(boxes, index, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    return load_numbers(boxes.data + index * boxes.row_stride, boxes.column_stride, mask, DTYPE)


@triton.jit
def _set_bit(words, before, number) -> tuple[tl.tensor, tl.tensor]:
    """The position and the word of set bit `number`, given how many are set `before` each of 32 words."""
    owner, position = tl.zeros_like(number), tl.zeros_like(number)
    for level in tl.static_range(4, -1, -1):
        owner += tl.where(tl.gather(before, owner + (1 << level), 0) <= number, 1 << level, 0)
    word, rank = tl.gather(words, owner, 0), number - tl.gather(before, owner, 0)
    for level in tl.static_range(4, -1, -1):
        position += tl.where(popcount(word & low_bits(position + (1 << level))) <= rank, 1 << level, 0)
    return position, owner


@kernel(threads=32)
def points_in_polygons_kernel(out, points, polygons, rows, columns, DTYPE: tl.constexpr) -> None:
    """A lane owns a polygon. Its hull rules out most points, and all that isn't finite."""
    _, row_tile, column_tile = unravel_program(tl.cdiv(rows, POINTS), tl.cdiv(columns, LANES))
    first_row, column = row_tile * POINTS, column_tile * LANES + tl.arange(0, LANES)
    q = _load(polygons, column, column < columns, DTYPE)
    left, top, right, bottom = hull_of(q)
    own_x, own_y = _load_points(points, first_row + tl.arange(0, LANES), rows, DTYPE)
    pending = tl.zeros((LANES,), tl.uint32)
    for bit in tl.range(POINTS, loop_unroll_factor=8):
        lane = tl.full((LANES,), bit, tl.int32)
        x, y = tl.gather(own_x, lane, 0), tl.gather(own_y, lane, 0)
        pending |= tl.where((x > left) & (x < right) & (y > top) & (y < bottom), 1 << bit, 0).to(tl.uint32)

    inside = tl.zeros_like(pending)
    x_scale, y_scale = _safe_scale(left, right), _safe_scale(top, bottom)
    scaled = ()
    for i in tl.static_range(4):
        scaled += (q[2 * i] * x_scale, q[2 * i + 1] * y_scale)  # type: ignore[assignment]
    while tl.max(pending) != 0:
        row, rest = lowest_bit(pending), pending & (pending - 1)
        holds = _encloses(scaled, tl.gather(own_x, row, 0) * x_scale, tl.gather(own_y, row, 0) * y_scale)
        inside |= tl.where(holds, pending ^ rest, 0)
        pending = rest
    out += first_row * columns + column
    stored = tl.where(column < columns, tl.minimum(rows - first_row, POINTS), 0).to(tl.int32)
    for bit in tl.range(POINTS, loop_unroll_factor=8):
        tl.store(out, tl.where((inside >> bit) & 1 != 0, 1.0, 0.0), bit < stored)
        out += columns


@triton.jit
def _load_points(points, row, rows, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at = points.data + row * points.row_stride
    return tl.load(at, row < rows, 0).to(DTYPE), tl.load(at + points.column_stride, row < rows, 0).to(DTYPE)


@triton.jit
def _safe_scale(low, high) -> tl.tensor:
    """The power of two that takes an axis of a hull to just under the size at which products of sides overflow."""
    WIDE: tl.constexpr = low.dtype == tl.float64
    FRACTION: tl.constexpr = 52 if WIDE else 23
    BIAS: tl.constexpr = 1023 if WIDE else 127
    exponent = tl.maximum(tl.abs(low), tl.abs(high)).to(tl.int64 if WIDE else tl.int32, bitcast=True) >> FRACTION
    return (tl.minimum(-exponent + (2 * BIAS + BIAS // 2 - 5), 2 * BIAS) << FRACTION).to(low.dtype, bitcast=True)


@triton.jit
def _encloses(q, x, y) -> tl.tensor:
    """A point is inside if it is on no edge, and an odd number of them pass on its right."""
    odd, clear = tl.zeros(x.shape, tl.int1), tl.full(x.shape, 1, tl.int1)
    for i in tl.static_range(4):
        x1, y1, x2, y2 = q[2 * i] - x, q[2 * i + 1] - y, q[(2 * i + 2) % 8] - x, q[(2 * i + 3) % 8] - y
        turn = x1 * y2 - y1 * x2
        odd ^= ((y1 < 0) != (y2 < 0)) & ((turn > 0) == (y1 < 0))
        clear &= (turn != 0) | (x1 * x2 + y1 * y2 > 0)
    return odd & clear


def quadrilateral_iou(boxes1: Tensor, boxes2: Tensor, over_first: bool, aligned: bool) -> Tensor:
    rows, columns = 1 if aligned else boxes1.shape[0], boxes2.shape[0]
    out = boxes1.new_empty((columns,) if aligned else (rows, columns), dtype=compute_dtype(boxes1, boxes2))
    if out.numel():
        quadrilateral_overlap_kernel.launch(
            (cdiv(rows, ROWS.value) * cdiv(columns, LANES.value),), out, Matrix(boxes1, *boxes1.stride()),
            Matrix(boxes2, *boxes2.stride()), rows, columns, int(over_first), int(aligned),
        )  # fmt: skip
    return out


def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    rows, columns = points.shape[0], polygons.shape[0]
    out = points.new_empty(rows, columns, dtype=torch.float32)
    if out.numel():
        points_in_polygons_kernel.launch(
            (cdiv(rows, POINTS.value) * cdiv(columns, LANES.value),), out, Matrix(points, *points.stride()),
            Matrix(polygons, *polygons.stride()), rows, columns, triton_dtype(points, polygons),
        )  # fmt: skip
    return out
