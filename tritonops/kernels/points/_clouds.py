"""What the kernels on neighbourhoods share: the distance that decides, and clouds that are stacked end to end."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.views import Vector


class Stack(NamedTuple):
    """Clouds of points, each with some rows of another tensor."""

    point_counts: Any
    row_counts: Any
    clouds: Any


def stack_of(point_counts: Tensor, row_counts: Tensor) -> Stack:
    return Stack(
        Vector(point_counts, *point_counts.stride()), Vector(row_counts, *row_counts.stride()), len(row_counts)
    )


@triton.jit
def _end_of(counts, cloud, begin, total) -> tl.tensor:
    count = tl.load(counts.data + tl.cast(cloud, tl.int64) * counts.stride).to(tl.int64)
    return begin + tl.minimum(tl.maximum(count, 0), total - begin).to(tl.int32)


@triton.jit
def cloud_of_rows(stack, row, rows, points) -> tuple[tl.tensor, tl.tensor]:
    """The first point of each row's cloud, and its number of points. No count leads outside the tensors."""
    first, count = tl.zeros_like(row), tl.zeros_like(row)
    cloud, row_begin, point_begin = 0, 0, 0
    while cloud < stack.clouds:
        row_end = _end_of(stack.row_counts, cloud, row_begin, rows)
        point_end = _end_of(stack.point_counts, cloud, point_begin, points)
        inside = (row >= row_begin) & (row < row_end)
        first, count = tl.where(inside, point_begin, first), tl.where(inside, point_end - point_begin, count)
        cloud, row_begin, point_begin = cloud + 1, row_end, point_end
    return first, count


@triton.jit
def extent_of_cloud(counts, cloud, total) -> tuple[tl.tensor, tl.tensor]:
    """Where a cloud begins among the `total` that the `Vector` of `counts` divides, and its length."""
    begin, end, other = 0, 0, 0
    while other <= cloud:
        begin = end
        end, other = _end_of(counts, other, begin, total), other + 1
    return begin, end - begin


@triton.jit
def load_points(points, cloud, index, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """From `Matrices` [B, N, 3]. What is masked is infinitely far."""
    at = points.data + cloud * points.batch_stride + index.to(tl.int64) * points.row_stride
    x = tl.load(at, mask, float("inf")).to(DTYPE)
    y = tl.load(at + points.column_stride, mask, 0).to(DTYPE)
    return x, y, tl.load(at + points.column_stride + points.column_stride, mask, 0).to(DTYPE)


@triton.jit
def squared_distance(a, b) -> tl.tensor:
    """Between two tuples (x, y, z). It isn't finite if either isn't. Launch without fusion."""
    x, y, z = a[0] - b[0], a[1] - b[1], a[2] - b[2]
    return x * x + y * y + z * z


@triton.jit
def bits_of(distance) -> tl.tensor:
    """Integers in the order of distances that aren't negative. A warp reduces integers in one instruction."""
    return distance.to(tl.int64 if distance.dtype == tl.float64 else tl.int32, bitcast=True)
