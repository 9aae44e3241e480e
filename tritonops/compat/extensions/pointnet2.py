"""PointNet++'s `pointnet2_ops._ext`."""

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops.compat.mmcv._entries.common import check_upstream
from tritonops.ops import farthest, grouping, nearest
from tritonops.ops.ball_query import ball_query as query_balls
from tritonops.ops.grouping import gather_points, three_interpolate
from tritonops.ops.grouping import grouping_operation as group_points

__all__ = [
    "ball_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]
PADDING = 1e-3  # a point whose squared distance from the origin is at most this is no point


def furthest_point_sampling(points: Tensor, nsamples: int) -> Tensor:
    """The first sample is point 0, whatever it is. A later one is padding only in a cloud of nothing else."""
    check_tensor("points", points, "B", "N", 3, dtypes=FLOATS)
    is_real = ~(points.square().sum(2) <= PADDING)
    # As a copy of the first sample, padding is never the farthest, and comes only when no other point is left.
    chosen = farthest.furthest_point_sample(points.where(is_real[..., None], points[:, :1]), nsamples)
    if points.shape[1]:
        later, first_real = chosen[:, 1:], is_real.byte().argmax(1, keepdim=True).int()
        later.copy_(later.where(is_real.gather(1, later.long()), first_real))
    return chosen


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    return query_balls(0, radius, nsample, xyz, new_xyz)


def three_nn(unknowns: Tensor, knows: Tensor) -> list[Tensor]:
    """Its distances are squared."""
    distances, indices = nearest.three_nn(unknowns, knows)
    return [distances.square_(), indices]


def gather_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    check_tensor("idx", idx, "B", "M", dtypes=INTEGERS)
    return _spread(grad_out, idx[..., None], None, n)


def group_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    check_tensor("idx", idx, "B", "M", "S", dtypes=INTEGERS)
    return _spread(grad_out, idx[..., None], None, n)


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor, m: int) -> Tensor:
    check_tensor("idx", idx, "B", "M", 3, dtypes=INTEGERS)
    check_tensor("weight", weight, *idx.shape, dtypes=FLOATS)
    return _spread(grad_out, idx, weight, m)


def _spread(grad: Tensor, indices: Tensor, weights: Tensor | None, points: int) -> Tensor:
    """`indices` has each result's taps last."""
    check_upstream("grad_out", grad, indices, len(indices), "C", *indices.shape[1:-1])
    count = checked_int("the number of points", points, 0, farthest.MAX_COUNT)
    return grouping.gather_points_backward(grad.flatten(2), indices.flatten(1, -2), weights, count)
