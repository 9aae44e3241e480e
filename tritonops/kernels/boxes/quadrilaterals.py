"""Quadrilaterals against each other and against points. Only pairs whose hulls meet are intersected."""

import torch
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._matrices import unravel_program
from tritonops.kernels.boxes._quadrilaterals import hull_of, load_numbers, quadrilateral_overlap, widened
from tritonops.kernels.boxes._rectangles import hulls_meet
from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

ROWS, LANES = tl.constexpr(16), tl.constexpr(32)  # of a warp's tile
POINTS = tl.constexpr(32)


@kernel(threads=32)
def quadrilateral_overlap_kernel(out, first, second, rows, columns, over_first, aligned) -> None:
    """A lane owns a column of the tile. If `aligned` there is one row, in which each column has its own partner."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    _, row_tile, column_tile = unravel_program(tl.cdiv(rows, ROWS), tl.cdiv(columns, LANES))
    column, first_row = column_tile * LANES + tl.arange(0, LANES), row_tile * ROWS
    inside = column < columns
    b = load_numbers(second.data + column * second.row_stride, second.column_stride, inside, DTYPE)
    out += first_row * columns + column
    pending = inside.to(tl.uint32)
    if aligned == 0:
        row = tl.arange(0, ROWS)
        exists = first_row + row < rows
        x1, y1, x2, y2 = hull_of(
            load_numbers(first.data + (first_row + row) * first.row_stride, first.column_stride, exists, DTYPE)
        )
        left, top, right, bottom = hull_of(b)
        hulls = (
            (x1[:, None], y1[:, None], x2[:, None], y2[:, None]),
            (left[None, :], top[None, :], right[None, :], bottom[None, :]),
        )
        meet, wanted = hulls_meet(hulls[0], hulls[1]), exists[:, None] & inside[None, :]
        tl.store(out[None, :] + row.to(tl.int64)[:, None] * columns, 0, wanted & ~meet)
        pending = tl.sum(tl.where(wanted & meet, 1 << row[:, None], 0), 0).to(tl.uint32)
    while tl.max(pending) != 0:
        step = lowest_bit(pending).to(tl.int64)
        partner = first.data + tl.where(aligned != 0, column, first_row + step) * first.row_stride
        a = load_numbers(partner, first.column_stride, pending != 0, DTYPE)
        tl.store(out + step * columns, quadrilateral_overlap(widened(a), widened(b), over_first), pending != 0)
        pending &= pending - 1


@kernel()
def points_in_polygons_kernel(out, points, polygons, rows, columns, DTYPE: tl.constexpr) -> None:
    """A point is inside if it is on no edge, and an odd number of them pass on its right."""
    _, row_tile, column_tile = unravel_program(tl.cdiv(rows, POINTS), tl.cdiv(columns, LANES))
    row, column = row_tile * POINTS + tl.arange(0, POINTS), column_tile * LANES + tl.arange(0, LANES)
    at = points.data + row * points.row_stride
    x, y = tl.load(at, row < rows, 0).to(DTYPE), tl.load(at + points.column_stride, row < rows, 0).to(DTYPE)
    q = load_numbers(polygons.data + column * polygons.row_stride, polygons.column_stride, column < columns, DTYPE)
    left, top, right, bottom = hull_of(q)
    clear = (x[:, None] > left[None, :]) & (x[:, None] < right[None, :])  # also rules out all that isn't finite
    clear &= (y[:, None] > top[None, :]) & (y[:, None] < bottom[None, :])
    odd = tl.zeros((POINTS, LANES), tl.int1)
    for i in tl.static_range(4):
        x1, y1 = q[2 * i][None, :] - x[:, None], q[2 * i + 1][None, :] - y[:, None]
        x2, y2 = q[(2 * i + 2) % 8][None, :] - x[:, None], q[(2 * i + 3) % 8][None, :] - y[:, None]
        turn = x1 * y2 - y1 * x2
        odd ^= ((y1 < 0) != (y2 < 0)) & ((turn > 0) == (y1 < 0))
        clear &= (turn != 0) | (x1 * x2 + y1 * y2 > 0)
    wanted = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], tl.where(odd & clear, 1.0, 0.0), wanted)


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
