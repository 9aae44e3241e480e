"""The k nearest points to each centre.

One warp walks a cloud for a few centres. It keeps the best k of each in its lanes, and a block's points enter nearest
first, until none beats the worst that is kept. Entries never move: each carries its rank, and a newcomer takes the lane
of the last. After the first blocks few points enter, so most cost only their distance.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import INFINITY, next_power_of_2, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices
from tritonops.kernels.points._clouds import Stack, cloud_of_rows, load_points, squared_distance, stack_of

CENTRES, POINTS = tl.constexpr(4), tl.constexpr(256)


@triton.jit
def _keys_of(distance) -> tl.tensor:
    """Unsigned, so that NaN of either sign lies beyond infinity."""
    return distance.to(tl.uint64 if distance.dtype == tl.float64 else tl.uint32, bitcast=True)


@kernel(threads=32)
def nearest_kernel(
    indices, distances, points, centres, stack, point_count, centre_count, k,
    DTYPE: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """`indices` is a view [B, M, k], and `distances`, if wanted, has its strides. A `stack` divides one cloud."""
    cloud, first_row = list_and_start(centre_count, CENTRES)
    row, slot = first_row + tl.arange(0, CENTRES), tl.arange(0, SLOTS)[None, :]
    centre = load_points(centres, cloud, row, row < centre_count, DTYPE)
    centre = centre[0][:, None], centre[1][:, None], centre[2][:, None]

    worst = _keys_of(tl.full((CENTRES,), INFINITY, DTYPE))
    beyond = _keys_of(tl.full((), INFINITY, DTYPE))
    kept = tl.where(slot < k, worst[:, None], 0)  # nothing gets ahead of the spare slots
    kept_index = tl.zeros((CENTRES, SLOTS), tl.int32)
    rank = kept_index + slot
    if stack is None:
        start = 0
        end, has_points = point_count, point_count > 0
    else:  # these centres may belong to several clouds
        first, count = cloud_of_rows(stack, row, centre_count, point_count)
        start, end = tl.min(tl.where(count > 0, first, point_count)), tl.max(tl.where(count > 0, first + count, 0))
        first, count = first[:, None], count[:, None]
        kept_index, has_points = kept_index + first, count > 0
    while start < end:
        index = start + tl.arange(0, POINTS)
        x, y, z = load_points(points, cloud, index, index < end, DTYPE)
        keys = _keys_of(squared_distance((x[None, :], y[None, :], z[None, :]), centre))
        if stack is not None:
            keys = tl.where((index[None, :] >= first) & (index[None, :] < first + count), keys, beyond)
        best = tl.min(keys, 1)
        while tl.max((best < worst).to(tl.int32)) > 0:
            winner = tl.min(tl.where(keys == best[:, None], index[None, :], point_count), 1)[:, None]
            behind = kept > best[:, None]
            leaves = behind & (rank == k - 1)
            rank = tl.where(leaves, tl.min(tl.where(behind, rank, k), 1)[:, None], tl.where(behind, rank + 1, rank))
            kept, kept_index = tl.where(leaves, best[:, None], kept), tl.where(leaves, winner, kept_index)
            keys = tl.where(index[None, :] == winner, beyond, keys)
            best, worst = tl.min(keys, 1), tl.max(kept, 1)
        start += POINTS

    at = (cloud * indices.batch_stride + row.to(tl.int64) * indices.row_stride)[:, None]
    at += rank.to(tl.int64) * indices.column_stride
    wanted = (row < centre_count)[:, None] & (slot < k)
    tl.store(indices.data + at, tl.where(has_points, kept_index, -1), wanted)
    if distances is not None:
        squared = kept.to(DTYPE, bitcast=True)
        tl.store(distances + at, tl.sqrt(squared) if squared.dtype == tl.float64 else tl.sqrt_rn(squared), wanted)


def _search(
    indices: Matrices, distances: Tensor | None, points: Tensor, centres: Tensor, k: int, stack: Stack | None = None
) -> None:
    clouds, centre_count, _ = centres.shape
    if clouds and centre_count:
        nearest_kernel.launch(
            list_grid(clouds, centre_count, CENTRES.value), indices, distances, Matrices(points, *points.stride()),
            Matrices(centres, *centres.stride()), stack, points.shape[1], centre_count, k,
            triton_dtype(points, centres), max(next_power_of_2(k), 32),
        )  # fmt: skip


def knn(points: Tensor, centres: Tensor, k: int) -> Tensor:
    clouds, centre_count, _ = centres.shape
    indices = points.new_empty(clouds, k, centre_count, dtype=torch.int32)
    _search(Matrices(indices, k * centre_count, 1, centre_count), None, points, centres, k)
    return indices


def three_nn(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    distances, indices = centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)
    _search(Matrices(indices, *indices.stride()), distances, points, centres, 3)
    return distances, indices


def stacked_three_nn(
    points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor
) -> tuple[Tensor, Tensor]:
    distances, indices = centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)
    _search(
        Matrices(indices, 0, 3, 1), distances, points[None], centres[None], 3, stack_of(point_counts, centre_counts)
    )
    return distances, indices
