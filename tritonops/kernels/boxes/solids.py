"""Upright boxes in space. Their footprints are `_rectangles`, and the matrix is tiled as in `rotated`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._containers import holding_bits, load_containers
from tritonops.kernels.boxes._matrices import BOX_UNITS, as_matrices, row_starts, unravel_program
from tritonops.kernels.boxes._rectangles import (
    area_gradient,
    area_of,
    intersection,
    load_rectangles,
    store_each,
    turned,
    widened,
)
from tritonops.kernels.boxes.rotated import LANES, PAIRS_PER_PROGRAM, from_lane, meeting_bits
from tritonops.kernels.common.arithmetic import cdiv, divide, triton_dtype
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices, Matrix

POINTS = tl.constexpr(64)  # of one warp, which prepares each box once for all of them


class Heights(NamedTuple):
    z: Any
    dz: Any


@kernel(threads=32, unit=BOX_UNITS)
def solid_overlap_kernel(first, second, out, rows, columns, FOOTPRINTS: tl.constexpr) -> None:
    """A lane owns a column of the tile."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    _, row_tile, column_tile = unravel_program(tl.cdiv(rows, LANES), tl.cdiv(columns, LANES))
    lanes, first_row = tl.arange(0, LANES), row_tile * LANES
    column = column_tile * LANES + lanes
    a, a_hull, a_heights = _load(first, 0, tl.minimum(first_row + lanes, rows - 1), DTYPE)
    b, b_hull, b_heights = _load(second, 0, tl.minimum(column, columns - 1), DTYPE)

    out += first_row * columns + column
    inside = column < columns
    pending = tl.where(inside, meeting_bits(b_hull, a_hull, rows - first_row, out, columns, inside), 0)
    while tl.max(pending) != 0:
        row = lowest_bit(pending)
        if FOOTPRINTS:  # with no union to divide by, a large box's rounding errors would show
            result = intersection(widened(from_lane(a, row)), widened(b))
        else:
            heights = Heights(tl.gather(a_heights.z, row, 0), tl.gather(a_heights.dz, row, 0))
            result = _iou(from_lane(a, row), heights, b, b_heights)
        tl.store(out + row.to(tl.int64) * columns, result, pending != 0)
        pending &= pending - 1


@kernel(unit=BOX_UNITS)
def paired_solid_iou_kernel(grad, first, second, out, pairs, rows) -> None:
    """Stores each pair's IoU or, given `grad`, the gradient of its first box."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    pair = tl.program_id(0).to(tl.int64) * PAIRS_PER_PROGRAM + tl.arange(0, PAIRS_PER_PROGRAM)
    batch, row = tl.minimum(pair, pairs - 1) // rows, tl.minimum(pair, pairs - 1) % rows
    a, _, a_heights = _load(first, batch, row, DTYPE)
    b, _, b_heights = _load(second, batch, row, DTYPE)
    if grad is None:
        tl.store(out + pair, _iou(a, a_heights, b, b_heights), pair < pairs)
    else:
        upstream = tl.load(grad.data + batch * grad.row_stride + row * grad.column_stride)
        gradient = _iou_gradient(widened(a), _widened(a_heights), widened(b), _widened(b_heights), upstream)
        store_each(out + pair * 7, gradient, pair < pairs)


@kernel(threads=32)
def points_in_solids_kernel(
    points, boxes, out, count, box_count, FIRST_ONLY: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Each lane prepares one of 32 boxes. Each point then meets them in turn, and gets a word with a bit for each."""
    cloud, start = list_and_start(count, POINTS)
    index, lanes = start.to(tl.int64) + tl.arange(0, POINTS), tl.arange(0, LANES)
    own, step = row_starts(points, cloud, tl.minimum(index, count - 1)), tl.cast(points.column_stride, tl.int64)
    x, y, z = tl.load(own).to(DTYPE), tl.load(own + step).to(DTYPE), tl.load(own + 2 * step).to(DTYPE)
    found = tl.full((POINTS,), -1, tl.int32)
    chunk = 0
    while chunk < box_count:
        prepared = load_containers(boxes, cloud, tl.minimum(chunk + lanes, box_count - 1).to(tl.int64), DTYPE)
        word = holding_bits(prepared, box_count - chunk, (x, y, z))
        if FIRST_ONLY:
            found = tl.where((found < 0) & (word != 0), chunk + lowest_bit(word), found)
        else:
            flags = (word[:, None] >> lanes.to(tl.uint32)[None, :]) & 1
            places = (cloud * count + index)[:, None] * box_count + (chunk + lanes)[None, :]
            tl.store(out + places, flags, (index < count)[:, None] & (chunk + lanes < box_count)[None, :])
        chunk += LANES
    if FIRST_ONLY:
        tl.store(out + cloud * count + index, found, index < count)


@triton.jit
def _load(boxes, batch, index, DTYPE: tl.constexpr) -> tuple:
    """Footprints, their hulls, and `Heights`. A height that isn't finite makes the footprint NaN."""
    first, step = row_starts(boxes, batch, index), tl.cast(boxes.column_stride, tl.int64)
    footprint, hull = load_rectangles(first, step, None, "solid", DTYPE)
    return footprint, hull, Heights(tl.load(first + 2 * step).to(DTYPE), tl.load(first + 5 * step).to(DTYPE))


@triton.jit
def _shared_height(a, b) -> tl.tensor:
    """From the distance of the centres, so that it is as exact far above the ground, and all of a nested box's."""
    return tl.maximum(tl.minimum((a.dz + b.dz) * 0.5 - tl.abs(a.z - b.z), tl.minimum(a.dz, b.dz)), 0)


@triton.jit
def _iou(a, a_heights, b, b_heights) -> tl.tensor:
    common = intersection(a, b) * _shared_height(a_heights, b_heights)
    return tl.where(common == 0, 0, divide(common, area_of(a) * a_heights.dz + area_of(b) * b_heights.dz - common))


@triton.jit
def _iou_gradient(a, a_heights, b, b_heights, upstream) -> tuple[tl.tensor, ...]:
    """`d_term` is `upstream` times the derivative by a term."""
    area, height = intersection(a, b), _shared_height(a_heights, b_heights)
    common = area * height
    per_union = 1 / (area_of(a) * a_heights.dz + area_of(b) * b_heights.dz - common)
    d_volume = tl.where(common == 0, 0, -upstream * (common * per_union) * per_union)
    d_common = tl.where(common == 0, 0, upstream * per_union - d_volume)
    d_along, d_across, d_dx, d_dy, d_yaw = area_gradient(
        a, b, common, d_common * height, d_volume * a_heights.dz, tl.float64
    )
    d_x, d_y = turned(d_along, d_across, a.cos, a.sin)
    rise, room = a_heights.z - b_heights.z, (b_heights.dz - a_heights.dz) * 0.5
    top, bottom = d_common * area * _share_inside(rise, room), d_common * area * _share_inside(-rise, room)
    return d_x, d_y, top - bottom, d_dx, d_dy, (top + bottom) * 0.5 + d_volume * area_of(a), d_yaw


@triton.jit
def _share_inside(rise, room) -> tl.tensor:
    """A face that lies on the other box's counts half, as an edge does."""
    return tl.where(rise < room, 1.0, tl.where(rise == room, 0.5, 0.0))


@triton.jit
def _widened(heights) -> Heights:
    return Heights(heights.z.to(tl.float64), heights.dz.to(tl.float64))


def solid_overlap(boxes1: Tensor, boxes2: Tensor, footprints: bool) -> Tensor:
    rows, columns = boxes1.shape[0], boxes2.shape[0]
    out = boxes1.new_empty(rows, columns, dtype=compute_dtype(boxes1, boxes2))
    if programs := cdiv(rows, LANES.value) * cdiv(columns, LANES.value):
        first, second = as_matrices(boxes1, ()), as_matrices(boxes2, ())
        solid_overlap_kernel.launch((programs,), first, second, out, rows, columns, footprints)
    return out


def paired_solid_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return _fill_pairs(boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2)), None, boxes1, boxes2)


def paired_solid_iou_backward(grad: Tensor, boxes: Tensor, others: Tensor) -> Tensor:
    return _fill_pairs(grad.new_empty(boxes.shape), Matrix(grad, *grad.stride()), boxes, others)


def _fill_pairs(out: Tensor, grad: Matrix | None, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    clouds, rows, _ = boxes1.shape
    if pairs := clouds * rows:
        first, second = Matrices(boxes1, *boxes1.stride()), Matrices(boxes2, *boxes2.stride())
        paired_solid_iou_kernel.launch((cdiv(pairs, PAIRS_PER_PROGRAM.value),), grad, first, second, out, pairs, rows)
    return out


def points_in_solids(points: Tensor, boxes: Tensor, first_only: bool) -> Tensor:
    (clouds, count, _), box_count = points.shape, boxes.shape[1]
    out = points.new_empty((clouds, count) if first_only else (clouds, count, box_count), dtype=torch.int32)
    if out.numel():
        points_in_solids_kernel.launch(
            list_grid(clouds, count, POINTS.value), Matrices(points, *points.stride()),
            Matrices(boxes, *boxes.stride()), out, count, box_count, first_only, triton_dtype(points, boxes),
        )  # fmt: skip
    return out
