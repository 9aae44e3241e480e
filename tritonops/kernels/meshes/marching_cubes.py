"""The parts of marching cubes that read the volume: signs, vertices and gradients. The topology is in `_cells`.

Edge `3 * voxel + axis` starts at that flat voxel of the batch; axis 0 is x.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import all_finite, cdiv, divide, rounded
from tritonops.kernels.common.bits import pack
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start
from tritonops.kernels.common.views import Matrix
from tritonops.kernels.meshes._cells import WORDS, empty_workspace, triangulate

VOXELS = tl.constexpr(32 * WORDS.value)
VERTICES = tl.constexpr(256)
ENDS = tl.constexpr(128)
SNAP = tl.constexpr(1e-5)

_VECTOR_LOADS = ("volumes.data", "volumes.batch_stride", "voxels")


class Volumes(NamedTuple):
    """[N, D, H, W]."""

    data: Any
    batch_stride: Any
    z_stride: Any
    y_stride: Any
    x_stride: Any
    depth: Any
    height: Any
    width: Any


@triton.jit
def _load_block(volumes, voxels, DTYPE: tl.constexpr, DENSE: tl.constexpr) -> tuple:
    """This program's volume and its VOXELS values, with NaN past the end."""
    volume, block = list_and_start((voxels - 1) // VOXELS + 1, 1)
    flat = block.to(voxels.dtype) * VOXELS + tl.arange(0, VOXELS)
    if DENSE:
        offset = flat
    else:
        row, x = flat // volumes.width, (flat % volumes.width).to(tl.int64)
        z, y = (row // volumes.height).to(tl.int64), (row % volumes.height).to(tl.int64)
        offset = z * volumes.z_stride + y * volumes.y_stride + x * volumes.x_stride
    values = tl.load(volumes.data + volume * volumes.batch_stride + offset, flat < voxels).to(DTYPE)
    return volume, tl.where(flat < voxels, values, float("nan"))


@kernel(aligned=_VECTOR_LOADS)
def _extremes_kernel(volumes, extremes, voxels, DENSE: tl.constexpr) -> None:
    """A block's least finite value, and its greatest one negated, so that one `amin` finishes both."""
    _, values = _load_block(volumes, voxels, extremes.dtype.element_ty, DENSE)
    finite = all_finite((values,))
    extremes += 2 * tl.program_id(0).to(tl.int64)
    tl.store(extremes, tl.min(tl.where(finite, values, float("inf"))))
    tl.store(extremes + 1, tl.min(tl.where(finite, -values, float("inf"))))


@triton.jit
def _middle(low, high) -> tl.tensor:
    return tl.where(low == high, low, low * 0.5 + high * 0.5)


@triton.jit
def _level(ranges, volume) -> tl.tensor:
    return _middle(tl.load(ranges + 2 * volume), tl.load(ranges + 2 * volume + 1))


@kernel(aligned=_VECTOR_LOADS)
def _signs_kernel(volumes, extremes, ranges, signs, voxels, isolevel: tl.float64, DENSE: tl.constexpr) -> None:
    """Also writes each volume's range: from its `extremes` if they are given, and otherwise `isolevel` twice."""
    volume, values = _load_block(volumes, voxels, ranges.dtype.element_ty, DENSE)
    if extremes is None:
        low = rounded(isolevel, values.dtype)
        high = low
    else:
        low, high = tl.load(extremes + 2 * volume), -tl.load(extremes + 2 * volume + 1)
    tl.store(signs + tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS), pack(values < _middle(low, high)))
    if tl.program_id(0) % ((voxels - 1) // VOXELS + 1) == 0:
        tl.store(ranges + 2 * volume, low)
        tl.store(ranges + 2 * volume + 1, high)


@triton.jit
def _locate(volumes, voxel) -> tuple:
    """A flat voxel's volume, its (x, y, z), and its address."""
    row = voxel // volumes.width
    plane = row // volumes.height
    volume = plane // volumes.depth
    x, y, z = voxel - row * volumes.width, row - plane * volumes.height, plane - volume * volumes.depth
    offset = volume * volumes.batch_stride + z * volumes.z_stride + y * volumes.y_stride + x * volumes.x_stride
    return volume, (x, y, z), volumes.data + offset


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


@kernel()
def _vertices_kernel(volumes, ranges, edges, vertices, count, local) -> None:
    DTYPE: tl.constexpr = vertices.dtype.element_ty
    vertex = tl.program_id(0).to(tl.int64) * VERTICES + tl.arange(0, VERTICES)
    edge = tl.load(edges + tl.minimum(vertex, count - 1))
    axis, sides = edge % 3, (volumes.width, volumes.height, volumes.depth)
    volume, point, address = _locate(volumes, edge // 3)
    second = tl.load(address + _by_axis(axis, volumes.x_stride, volumes.y_stride, volumes.z_stride)).to(DTYPE)
    fraction, _ = _crossing(tl.load(address).to(DTYPE), second, _level(ranges, volume))
    for i in tl.static_range(3):
        coordinate = point[i].to(DTYPE) + tl.where(axis == i, fraction, 0)
        if local != 0:
            coordinate = divide(2 * coordinate, sides[i].to(DTYPE) - 1) - 1
        tl.store(vertices + 3 * vertex + i, coordinate, vertex < count)


@triton.jit
def _first_from(edges, count, wanted) -> tuple[tl.tensor, ...]:
    """Three binary searches in step: for each of `wanted`, the first of the ascending `edges` that isn't below it."""
    zeros, span = tl.zeros(wanted[0].shape, count.dtype), count
    first, second, third = zeros, zeros, zeros
    while span > 0:
        step = (span + 1) >> 1
        first += tl.where(tl.load(edges + (step - 1) + first) < wanted[0], step, 0)
        second += tl.where(tl.load(edges + (step - 1) + second) < wanted[1], step, 0)
        third += tl.where(tl.load(edges + (step - 1) + third) < wanted[2], step, 0)
        span -= step
    return first, second, third


@triton.jit
def _is_at(edges, count, vertex, edge) -> tl.tensor:
    listed = (vertex >= 0) & (vertex < count)
    return listed & (tl.load(edges + vertex, listed, 0) == edge)


@kernel(threads=ENDS.value)
def _gradient_kernel(grad, volumes, ranges, edges, result, count, local) -> None:
    """Each end of a crossed edge gathers from all six edges of its voxel, and the first of them stores the sum."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    end = tl.program_id(0).to(tl.int64) * ENDS + tl.arange(0, ENDS)
    sides, strides = (
        (volumes.width, volumes.height, volumes.depth),
        (volumes.x_stride, volumes.y_stride, volumes.z_stride),
    )
    own_edge, area = tl.load(edges + tl.minimum(end >> 1, count - 1)), sides[1].to(tl.int64) * sides[0]
    voxel = own_edge // 3 + (end & 1) * _by_axis(own_edge % 3, 1, sides[0], area)
    volume, _point, address = _locate(volumes, voxel)
    own, level = tl.load(address).to(DTYPE), _level(ranges, volume)

    # An edge that would leave the grid is never listed, so a wrapped neighbour is simply not found.
    arrivals = 3 * (voxel - 1), 3 * (voxel - sides[0]) + 1, 3 * (voxel - area) + 2
    leaving, along_y, along_z = _first_from(edges, count, (3 * voxel, arrivals[1], arrivals[2]))
    along_x = leaving  # it is among the three edges before those that leave
    for back in tl.static_range(1, 4):
        along_x = tl.where(_is_at(edges, count, leaving - back, arrivals[0]), leaving - back, along_x)
    arriving = along_x, along_y, along_z

    total, lowest = tl.zeros((ENDS,), DTYPE), tl.zeros_like(leaving) + count
    for axis in tl.static_range(3):
        for arrives in tl.static_range(2):
            vertex = arriving[axis] if arrives else leaving
            found = _is_at(edges, count, vertex, arrivals[axis] if arrives else 3 * voxel + axis)
            other = tl.load(address - strides[axis] if arrives else address + strides[axis], found, 0).to(DTYPE)
            first, second = (other, own) if arrives else (own, other)
            fraction, moves = _crossing(first, second, level)
            at = grad.data + vertex.to(tl.int64) * grad.row_stride + grad.column_stride.to(tl.int64) * axis
            along = tl.load(at, found, 0)
            along = tl.where(local != 0, 2 * along / (sides[axis].to(DTYPE) - 1), along)
            total += tl.where(found & moves, along * (-fraction if arrives else fraction - 1) / (second - first), 0)
            lowest = tl.where(found, tl.minimum(lowest, vertex), lowest)
            if not arrives:
                leaving += found.to(leaving.dtype)
    tl.store(result + voxel, total, (lowest == end >> 1) & (lowest < count))


def marching_cubes(volumes: Tensor, isolevel: float | None, local: bool) -> list[Tensor]:
    batch, depth, height, width = shape = volumes.shape
    ranges = volumes.new_empty(batch, 2, dtype=compute_dtype(volumes))
    if batch == 0 or min(depth, height, width) < 2:  # there are no cells, and so no level
        edges, faces = volumes.new_empty(0, dtype=torch.int64), volumes.new_empty(0, 3, dtype=torch.int64)
        sizes = [volumes.new_empty(0, 0, 0, dtype=torch.uint8) for _ in range(batch)]
        return [ranges.new_empty(0, 3), faces, edges, ranges.zero_(), *sizes]

    strides, voxels = volumes.stride(), depth * height * width
    view, dense = Volumes(volumes, *strides, *shape[1:]), strides[1:] == (height * width, width, 1)
    blocks, extremes = cdiv(voxels, VOXELS.value), None
    if isolevel is None:
        extremes = ranges.new_empty(batch, blocks, 2)
        _extremes_kernel.launch((batch * blocks,), view, extremes, voxels, dense)
        if blocks > 1:
            extremes = extremes.amin(1)
    signs = empty_workspace(volumes, batch * blocks)
    _signs_kernel.launch((batch * blocks,), view, extremes, ranges, signs, voxels, isolevel or 0.0, dense)
    edges, faces, (vertex_starts, face_starts) = triangulate(signs, shape, blocks)
    count = vertex_starts[-1]
    vertices = ranges.new_empty(count, 3)
    if count:
        _vertices_kernel.launch((cdiv(count, VERTICES.value),), view, ranges, edges, vertices, count, int(local))
    sizes = [
        faces.new_empty(
            vertex_starts[i + 1] - vertex_starts[i], face_starts[i + 1] - face_starts[i], 0, dtype=torch.uint8
        )
        for i in range(batch)
    ]
    return [vertices, faces, edges, ranges, *sizes]


def marching_cubes_backward(grad: Tensor, volumes: Tensor, edges: Tensor, ranges: Tensor, local: bool) -> Tensor:
    result = grad.new_zeros(volumes.shape)
    if count := edges.shape[0]:
        _gradient_kernel.launch(
            (cdiv(2 * count, ENDS.value),), Matrix(grad, *grad.stride()),
            Volumes(volumes, *volumes.stride(), *volumes.shape[1:]), ranges, edges, result, count, int(local),
        )  # fmt: skip
    return result
