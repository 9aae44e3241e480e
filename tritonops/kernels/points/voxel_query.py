"""The first points within a radius of each centre, among those of the voxels around it.

One warp walks a centre's window, cut to the grid, until its list is full. Neighbouring lanes read neighbouring voxels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import INFINITY, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.points._clouds import load_points, squared_distance

VOXELS = tl.constexpr(128)  # read at once


class Axis(NamedTuple):
    size: Any
    stride: Any
    reach: Any


@triton.jit
def _window(coordinate, axis) -> tuple[tl.tensor, tl.tensor]:
    """The offset of the window's first voxel along an axis, and its number of voxels."""
    middle = tl.minimum(tl.maximum(tl.load(coordinate).to(tl.int64), -(2**40)), 2**40)  # so that nothing overflows
    begin, end = tl.maximum(middle - axis.reach, 0), tl.minimum(middle + axis.reach + 1, axis.size)
    return begin * axis.stride, tl.maximum(end - begin, 0).to(tl.uint32)


@kernel(threads=32)
def voxel_query_kernel(
    out, points, centres, cells, grid, clouds, z, y, x, point_count, samples, radius: tl.float64, DTYPE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cell, step = cells.data + row * cells.row_stride, tl.cast(cells.column_stride, tl.int64)
    cloud_offset, exists = _window(cell, clouds)
    z_offset, depth = _window(cell + step, z)
    y_offset, height = _window(cell + 2 * step, y)
    x_offset, width = _window(cell + 3 * step, x)
    corner, voxels = grid + (cloud_offset + z_offset + y_offset + x_offset), exists * depth * height * width
    centre, reach = load_points(centres, 0, row, True, DTYPE), rounded(radius, DTYPE)
    own, lane = out + row * samples, tl.arange(0, VOXELS)

    start, found, first = tl.zeros((), tl.uint32), tl.zeros((), tl.int32), 0
    while (start < voxels) & (found < samples):
        voxel = start + lane.to(tl.uint32)
        line = voxel // width
        at = (line // height).to(tl.int64) * z.stride + (line % height).to(tl.int64) * y.stride
        index = tl.load(corner + (at + (voxel % width).to(tl.int64) * x.stride), voxel < voxels, 0)
        occupied = (voxel < voxels) & (index >= 0) & (index.to(tl.int64) < point_count)
        if tl.max(occupied.to(tl.int32)) > 0:  # most of a lidar's grid is empty
            distance = squared_distance(load_points(points, 0, index, occupied, DTYPE), centre)
            near = (distance <= reach * reach) & (distance < INFINITY)
            place = found + tl.cumsum(near.to(tl.int32), 0)
            tl.store(own + place - 1, index, near & (place <= samples))
            first += tl.sum(tl.where(near & (place == 1), index.to(tl.int32), 0))
            found = tl.max(place)
        start += VOXELS

    while found < samples:
        place = found + lane
        tl.store(own + place, tl.where(place == 0, -1, first), place < samples)
        found += VOXELS


def voxel_query(
    points: Tensor, centres: Tensor, cells: Tensor, grid: Tensor, reach: Sequence[int], radius: float, samples: int
) -> Tensor:
    out = points.new_empty(centres.shape[0], samples, dtype=torch.int32)
    if out.numel():
        voxel_query_kernel.launch(
            (centres.shape[0],), out, Matrices(points, 0, *points.stride()), Matrices(centres, 0, *centres.stride()),
            Matrix(cells, *cells.stride()), grid, *map(Axis, grid.shape, grid.stride(), (0, *reach)), points.shape[0],
            samples, radius, triton_dtype(points, centres),
        )  # fmt: skip
    return out
