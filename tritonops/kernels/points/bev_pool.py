"""Features summed into the cells of a grid. The points are sorted by cell, and a crowded cell is summed in pieces."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix
from tritonops.kernels.points._row_sums import sum_rows
from tritonops.kernels.points.scatter import scatter_points_backward

POINTS = tl.constexpr(256)
COLUMNS = tl.constexpr((3, 2, 0, 1))  # of the coordinates, in the order of the grid's axes


@kernel()
def bev_cells_kernel(cells, ones, coords, size, count) -> None:
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    source, step = coords.data + point * coords.row_stride, tl.cast(coords.column_stride, tl.int64)
    cell, inside = tl.zeros((POINTS,), tl.int32), point < count
    for axis in tl.static_range(4):
        coordinate = tl.load(source + step * COLUMNS[axis], point < count, 0).to(tl.int64)
        inside &= (coordinate >= 0) & (coordinate < size[axis])
        cell = cell * size[axis] + coordinate.to(tl.int32)
    tl.store(cells + point, tl.where(inside, cell, -1), point < count)
    if ones is not None:
        tl.store(ones + point, 1, point < count)


def _cells(coords: Tensor, size: Sequence[int], ones: Tensor | None) -> Tensor:
    """Each point's place in the flattened grid, or -1."""
    count = coords.shape[0]
    cells = coords.new_empty(count, dtype=torch.int32)
    grid = (cdiv(count, POINTS.value),)
    bev_cells_kernel.launch(grid, cells, ones, Matrix(coords, *coords.stride()), tuple(size), count)
    return cells


def bev_pool(feats: Tensor, coords: Tensor, size: Sequence[int]) -> Tensor:
    (count, channels), (clouds, *sides) = feats.shape, size
    out = feats.new_empty(clouds, channels, *sides)
    if not count or not out.numel():
        return out.zero_()
    ones = feats.new_empty(count, 1, dtype=compute_dtype(feats))
    sum_rows(out.view(clouds, channels, math.prod(sides)), feats, _cells(coords, size, ones), ones, 1)
    return out


def bev_pool_backward(grad: Tensor, coords: Tensor) -> Tensor:
    clouds, channels, *sides = grad.shape
    if not coords.shape[0] or not grad.numel():
        return grad.new_zeros(coords.shape[0], channels)
    rows = grad.movedim(1, 4).contiguous().view(-1, channels)  # many points read each, so the copy is the small part
    return scatter_points_backward(rows, _cells(coords, (clouds, *sides), None), None, None)
