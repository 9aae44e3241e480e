"""Points into the cells of a grid.

Hard voxelisation numbers each point's cell, and sorts the numbers stably. A voxel is then a run of entries, with its
points in input order. The first point of each run is marked where it lies in the input, so a running count of the marks
ranks the voxels by their first points. Last, each slot of the result fetches its own point.

Nothing is as large as the grid, nothing is atomic, and no program's work depends on how crowded a voxel is.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, divide
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

BLOCK = 256  # points or slots of a program


class Axis(NamedTuple):
    low: Any
    size: Any
    cells: Any


class Grid(NamedTuple):
    x: Any
    y: Any
    z: Any


class Runs(NamedTuple):
    keys: Any  # the cells' numbers, ascending; -1 for a point in none
    order: Any  # the point at each entry of `keys`
    ranks: Any  # for each point, how many voxels have begun with it or before
    starts: Any  # for a voxel's first point, its entry


def dynamic_voxelize(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Tensor:
    count = points.shape[0]
    coors = points.new_empty(count, 3, dtype=torch.int32)
    if count:
        cloud, grid = Matrix(points, *points.stride()), _grid(*voxel_size, *coors_range)
        _locate_kernel.launch((cdiv(count, BLOCK),), cloud, grid, coors, count, BLOCK)
    return coors


def hard_voxelize(
    points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    (count, channels), kept = points.shape, 0
    if count:
        cloud, grid = Matrix(points, *points.stride()), _grid(*voxel_size, *coors_range)
        runs = _runs(cloud, grid, count)
        kept = min(int(runs.ranks[-1]), max_voxels)
    voxels = points.new_empty(kept, max_points, channels)
    coors, sizes = points.new_empty(kept, 3, dtype=torch.int32), points.new_empty(kept, dtype=torch.int32)
    if kept:
        shape = count, channels, kept, max_points, count.bit_length()
        _fill_kernel.launch((cdiv(kept * max_points, BLOCK),), cloud, grid, runs, voxels, coors, sizes, *shape, BLOCK)
    return voxels, coors, sizes


@functools.lru_cache(64)
def _grid(*numbers: float) -> Grid:
    """From three sizes, three minima and three maxima, each rounded to float32. Half a cell counts as one."""
    sizes, lows, highs = np.array(numbers, np.float32).reshape(3, 3)
    cells = [math.floor(extent + 0.5) for extent in ((highs - lows) / sizes).tolist()]
    return Grid(*map(Axis, lows.tolist(), sizes.tolist(), cells))


def _runs(cloud: Matrix, grid: Grid, count: int) -> Runs:
    programs, narrow = (cdiv(count, BLOCK),), grid.x.cells * grid.y.cells * grid.z.cells <= 2**31
    keys = cloud.data.new_empty(count, dtype=torch.int32 if narrow else torch.int64)  # half the passes of a radix sort
    _number_kernel.launch(programs, cloud, grid, keys, count, BLOCK)
    keys, order = keys.sort(stable=True)
    marks, starts = keys.new_empty(count, dtype=torch.int32), keys.new_empty(count, dtype=torch.int32)
    _mark_kernel.launch(programs, keys, order, marks, starts, count, BLOCK)
    return Runs(keys, order, marks.cumsum(0, dtype=torch.int32), starts)


@triton.jit
def _cell_along(axis, address, present) -> tl.tensor:
    """-1 off the grid, and for NaN."""
    position = tl.load(address, present, 0)
    if position.dtype != tl.float64:
        position = position.to(tl.float32)
    low, size = tl.full((), axis.low, position.dtype), tl.full(position.shape, axis.size, position.dtype)
    cell = divide(position - low, size)
    return tl.where((cell >= 0) & (cell < axis.cells), cell, -1).to(tl.int32)


@triton.jit
def _cell_of(cloud, grid, point, present) -> tuple[tl.tensor, ...]:
    """z, y, x, and whether all three are on the grid."""
    row = cloud.data + point.to(tl.int64) * cloud.row_stride
    x = _cell_along(grid.x, row, present)
    y = _cell_along(grid.y, row + cloud.column_stride, present)
    z = _cell_along(grid.z, row + cloud.column_stride + cloud.column_stride, present)
    return z, y, x, (z | y | x) >= 0


@triton.jit
def _store_cell(coors, row, z, y, x, present) -> None:
    target = coors + 3 * row.to(tl.int64)
    tl.store(target, z, present)
    tl.store(target + 1, y, present)
    tl.store(target + 2, x, present)


@kernel()
def _locate_kernel(cloud, grid, coors, count, BLOCK: tl.constexpr) -> None:
    point = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    z, y, x, inside = _cell_of(cloud, grid, point, point < count)
    _store_cell(coors, point, tl.where(inside, z, -1), tl.where(inside, y, -1), tl.where(inside, x, -1), point < count)


@kernel()
def _number_kernel(cloud, grid, keys, count, BLOCK: tl.constexpr) -> None:
    point = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    z, y, x, inside = _cell_of(cloud, grid, point, point < count)
    key = (z.to(keys.dtype.element_ty) * grid.y.cells + y) * grid.x.cells + x
    tl.store(keys + point, tl.where(inside, key, -1), point < count)


@kernel()
def _mark_kernel(keys, order, marks, starts, count, BLOCK: tl.constexpr) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = entry < count
    opens = tl.load(keys + entry, present, -1) != tl.load(keys + entry - 1, present & (entry > 0), -1)
    point = tl.load(order + entry, present, 0)
    tl.store(marks + point, opens.to(tl.int32), present)
    tl.store(starts + point, entry, opens)


@triton.jit
def _first_point(ranks, voxel, count, steps) -> tl.tensor:
    """By bisection: as many points have a rank of at most `voxel`."""
    point = tl.zeros_like(voxel)
    while steps > 0:
        steps -= 1
        further = tl.minimum(point + (1 << steps), count)
        point = tl.where(tl.load(ranks + further - 1) <= voxel, further, point)
    return point


@kernel(threads=BLOCK)
def _fill_kernel(
    cloud, grid, runs, voxels, coors, sizes, count, channels, kept, max_points, steps, BLOCK: tl.constexpr
) -> None:
    origin = tl.program_id(0).to(tl.int64) * BLOCK
    place = (origin % max_points).to(tl.int32) + tl.arange(0, BLOCK)
    voxel, slot = (origin // max_points).to(tl.int32) + place // max_points, place % max_points
    present = voxel < kept
    start = tl.load(runs.starts + _first_point(runs.ranks, voxel, count, steps), present, 0)
    key, entry = tl.load(runs.keys + start), start + slot
    filled = present & (tl.load(runs.keys + entry, entry < count, -1) == key)
    point = tl.load(runs.order + entry, filled, 0)

    # The last slot that is filled knows the voxel's size, so it describes the voxel.
    last = filled & (tl.load(runs.keys + entry + 1, (entry + 1 < count) & (slot + 1 < max_points), -1) != key)
    tl.store(sizes + voxel, slot + 1, last)
    z, y, x, _ = _cell_of(cloud, grid, point, last)
    _store_cell(coors, voxel, z, y, x, last)

    source, target = cloud.data + point * cloud.row_stride, voxels + (origin + tl.arange(0, BLOCK)) * channels
    first = 0
    while first < channels:
        channel = (first + tl.arange(0, 4)).to(tl.int64)[None, :]
        values = tl.load(source[:, None] + channel * cloud.column_stride, filled[:, None] & (channel < channels), 0)
        tl.store(target[:, None] + channel, values, present[:, None] & (channel < channels))
        first += 4
