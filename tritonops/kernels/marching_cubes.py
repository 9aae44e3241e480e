"""The parts of marching cubes that read the volume: signs, vertices and gradients. The topology is in `_cells`.

Edge `3 * voxel + axis` starts at that flat voxel of the batch; axis 0 is x.
"""

import itertools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._bits import pack
from tritonops.kernels._cells import WORDS, triangulate, words_for
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import all_finite, cdiv, divide, rounded

VOXELS = tl.constexpr(32 * WORDS.value)
VERTICES = tl.constexpr(256)
ENDS = tl.constexpr(64)
SNAP = tl.constexpr(1e-5)
_SHAPE_AND_STRIDES = ["depth", "height", "width", "n_stride", "z_stride", "y_stride", "x_stride"]


@triton.jit
def _load_block(volumes, voxels, height, width, strides, DTYPE: tl.constexpr, DENSE: tl.constexpr) -> tuple:
    """This program's volume and its VOXELS values, with NaN past the end."""
    volume, block = list_and_start((voxels - 1) // VOXELS + 1, 1)
    flat = block.to(voxels.dtype) * VOXELS + tl.arange(0, VOXELS)
    if DENSE:
        offset = flat
    else:
        row = flat // width
        z, y, x = (row // height).to(tl.int64), (row % height).to(tl.int64), (flat % width).to(tl.int64)
        offset = z * strides[1] + y * strides[2] + x * strides[3]
    values = tl.load(volumes + volume * strides[0] + offset, flat < voxels).to(DTYPE)
    return volume, tl.where(flat < voxels, values, float("nan"))


# `voxels` and `n_stride` are specialised: where they are multiples of 16, the loads are vectors.
@triton.jit(do_not_specialize=["height", "width", "z_stride", "y_stride", "x_stride"])
def _range_kernel(
    volumes, extremes, voxels, height, width, n_stride, z_stride, y_stride, x_stride, DENSE: tl.constexpr
) -> None:
    """A block's least finite value, and its greatest one negated, so that one `amin` finishes both."""
    strides = (n_stride, z_stride, y_stride, x_stride)
    _, values = _load_block(volumes, voxels, height, width, strides, extremes.dtype.element_ty, DENSE)
    finite = all_finite((values,))
    extremes += 2 * tl.program_id(0).to(tl.int64)
    tl.store(extremes, tl.min(tl.where(finite, values, float("inf"))))
    tl.store(extremes + 1, tl.min(tl.where(finite, -values, float("inf"))))


@triton.jit
def _level(ranges, volume) -> tl.tensor:
    low, high = tl.load(ranges + 2 * volume), tl.load(ranges + 2 * volume + 1)
    return tl.where(low == high, low, low * 0.5 + high * 0.5)


@triton.jit(do_not_specialize=["height", "width", "z_stride", "y_stride", "x_stride"])
def _signs_kernel(
    volumes, ranges, signs, voxels, height, width, n_stride, z_stride, y_stride, x_stride, DENSE: tl.constexpr
) -> None:
    strides = (n_stride, z_stride, y_stride, x_stride)
    volume, values = _load_block(volumes, voxels, height, width, strides, ranges.dtype.element_ty, DENSE)
    tl.store(signs + tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS), pack(values < _level(ranges, volume)))


@triton.jit
def _locate(voxel, shape, strides) -> tuple:
    """A flat voxel's volume, its (x, y, z), and its offset in memory."""
    row = voxel // shape[2]
    plane = row // shape[1]
    volume = plane // shape[0]
    x, y, z = voxel - row * shape[2], row - plane * shape[1], plane - volume * shape[0]
    return volume, (x, y, z), volume * strides[0] + z * strides[1] + y * strides[2] + x * strides[3]


@triton.jit
def _by_axis(axis, x, y, z) -> tl.tensor:
    return tl.where(axis == 0, x, tl.where(axis == 1, y, z))


@triton.jit
def _crossing(first, second, level) -> tuple[tl.tensor, tl.tensor]:
    """How far from the first value to the second the vertex is, and whether that varies with them."""
    snap = rounded(SNAP, level.dtype)
    lost_first, lost_second = ~all_finite((first,)), ~all_finite((second,))
    at_first, at_second = lost_second | (tl.abs(level - first) < snap), tl.abs(level - second) < snap
    # Halving is exact, and keeps the difference of two huge values finite.
    fraction = divide(level * 0.5 - first * 0.5, second * 0.5 - first * 0.5)
    fraction = tl.where(at_first, 0, tl.where(at_second, 1, fraction))
    fraction = tl.where(lost_first, tl.where(lost_second, 0.5, 1.0), fraction)
    return fraction, ~(lost_first | at_first | at_second)


@triton.jit(do_not_specialize=["count", "local", *_SHAPE_AND_STRIDES], do_not_specialize_on_alignment=["volumes"])
def _vertices_kernel(
    volumes, ranges, edges, vertices, count, local, depth, height, width, n_stride, z_stride, y_stride, x_stride
) -> None:
    DTYPE: tl.constexpr = vertices.dtype.element_ty
    vertex = tl.program_id(0).to(tl.int64) * VERTICES + tl.arange(0, VERTICES)
    edge = tl.load(edges + tl.minimum(vertex, count - 1))
    axis, sides = edge % 3, (width, height, depth)
    volume, point, offset = _locate(edge // 3, (depth, height, width), (n_stride, z_stride, y_stride, x_stride))
    second = tl.load(volumes + offset + _by_axis(axis, x_stride, y_stride, z_stride)).to(DTYPE)
    fraction, _ = _crossing(tl.load(volumes + offset).to(DTYPE), second, _level(ranges, volume))
    for i in tl.static_range(3):
        coordinate = point[i].to(DTYPE) + tl.where(axis == i, fraction, 0)
        if local != 0:
            coordinate = divide(2 * coordinate, sides[i].to(DTYPE) - 1) - 1
        tl.store(vertices + 3 * vertex + i, coordinate, vertex < count)


@triton.jit
def _find(edges, count, wanted) -> tuple[tl.tensor, tl.tensor]:
    """A binary search: the index of each of `wanted` among the ascending `edges`, and whether it is there."""
    index, span = tl.zeros(wanted.shape, tl.int64), count.to(tl.int64)
    while span > 1:
        half = span // 2
        index = tl.where(tl.load(edges + index + half) <= wanted, index + half, index)
        span -= half
    return index, tl.load(edges + index) == wanted


@triton.jit(
    do_not_specialize=["count", "local", "grad_row", "grad_column", *_SHAPE_AND_STRIDES],
    do_not_specialize_on_alignment=["grad", "volumes", "ranges", "edges"],
)
def _gradient_kernel(
    grad, volumes, ranges, edges, result, count, local, grad_row, grad_column,
    depth, height, width, n_stride, z_stride, y_stride, x_stride,
) -> None:  # fmt: skip
    """Each end of a crossed edge gathers from all six edges of its voxel, and the first of them stores the sum."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    end = tl.program_id(0).to(tl.int64) * ENDS + tl.arange(0, ENDS)[:, None]
    own_edge, area = tl.load(edges + tl.minimum(end // 2, count - 1)), height.to(tl.int64) * width
    voxel = own_edge // 3 + end % 2 * _by_axis(own_edge % 3, 1, width, area)
    volume, _, offset = _locate(voxel, (depth, height, width), (n_stride, z_stride, y_stride, x_stride))

    # An edge that would leave the grid is never listed, so a wrapped neighbour is simply not found.
    slot = tl.arange(0, 8)[None, :]
    axis, arriving = slot // 2, slot % 2 == 1
    edge = 3 * (voxel - tl.where(arriving, _by_axis(axis, 1, width, area), 0)) + axis
    vertex, found = _find(edges, count, tl.where(slot < 6, edge, -1))
    step = _by_axis(axis, x_stride, y_stride, z_stride)
    low = volumes + offset - tl.where(arriving, step, 0)
    first, second = tl.load(low, found, 0).to(DTYPE), tl.load(low + step, found, 0).to(DTYPE)
    fraction, moves = _crossing(first, second, _level(ranges, volume))
    along = tl.load(grad + vertex * grad_row + axis.to(tl.int64) * grad_column, found, 0)
    if local != 0:
        along = 2 * along / (_by_axis(axis, width, height, depth).to(DTYPE) - 1)
    terms = tl.where(found & moves, along * tl.where(arriving, -fraction, fraction - 1) / (second - first), 0)
    stores = tl.min(tl.where(found, vertex, count), 1, keep_dims=True) == end // 2
    tl.store(result + voxel, tl.sum(terms, 1, keep_dims=True), stores)


def marching_cubes(volumes: Tensor, isolevel: float | None, local: bool) -> list[Tensor]:
    batch, *shape = volumes.shape
    dtype, voxels = compute_dtype(volumes), math.prod(shape)
    if batch == 0 or min(shape) < 2:  # there are no cells, and so no level
        edges, faces = volumes.new_empty(0, dtype=torch.int64), volumes.new_empty(0, 3, dtype=torch.int64)
        ranges, starts = volumes.new_zeros(batch, 2, dtype=dtype), [[0] * (batch + 1)] * 2
    else:
        grid = list_grid(batch, voxels, VOXELS.value)
        layout = (voxels, *shape[1:], *volumes.stride(), volumes[0].is_contiguous())
        if isolevel is None:
            extremes = volumes.new_empty(batch, grid[0] // batch, 2, dtype=dtype)
            _range_kernel[grid](volumes, extremes, *layout)
            ranges = extremes.amin(1)
            ranges[:, 1].neg_()
        else:
            ranges = volumes.new_full((batch, 2), isolevel, dtype=torch.float64).to(dtype)
        signs = volumes.new_empty(batch, words_for(volumes.shape), dtype=torch.uint32)
        _signs_kernel[grid](volumes, ranges, signs, *layout, enable_fp_fusion=False)
        edges, faces, starts = triangulate(signs, volumes.shape)
    vertices = ranges.new_empty(len(edges), 3)
    if len(edges):
        _vertices_kernel[(cdiv(len(edges), VERTICES.value),)](
            volumes, ranges, edges, vertices, len(edges), int(local), *shape, *volumes.stride(), enable_fp_fusion=False
        )
    counts = ([after - before for before, after in itertools.pairwise(row)] for row in starts)
    sizes = (volumes.new_empty(*size, 0, dtype=torch.uint8) for size in zip(*counts, strict=True))
    return [vertices, faces, edges, ranges, *sizes]


def marching_cubes_backward(grad: Tensor, volumes: Tensor, edges: Tensor, ranges: Tensor, local: bool) -> Tensor:
    result = grad.new_zeros(volumes.shape)
    if len(edges):
        _gradient_kernel[(cdiv(2 * len(edges), ENDS.value),)](
            grad, volumes, ranges, edges, result, len(edges), int(local), *grad.stride(), *volumes.shape[1:],
            *volumes.stride(), enable_fp_fusion=False,
        )  # fmt: skip
    return result
