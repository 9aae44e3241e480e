"""Farthest point sampling."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int, detached
from tritonops._core.dtypes import FLOATS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count, check_points


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """`mmcv.ops.furthest_point_sample`: picks points that are spread over a cloud.

    It takes the first point, and then each time the farthest from those already taken.

    Ties go to the lowest index, and points that aren't finite come last. Once all are taken the rest is 0.

    Args:
        points_xyz: `[B, N, 3]`.
        num_points: how many to take from each cloud.

    Returns:
        int32 `[B, num_points]`, all -1 if N is 0.
    """
    check_points("points_xyz", points_xyz, "B", "N")
    return farthest_points(detached(points_xyz), checked_int("num_points", num_points, 0, MAX_COUNT))


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """`mmcv.ops.furthest_point_sample_with_dist`: `furthest_point_sample` by given distances.

    Args:
        points_dist: `[B, N, N]`, with the distances from a point in its row. A negative one counts as 0 and NaN as
            infinite. A point is finite if its distance to itself is.
        num_points: how many to take from each cloud.
    """
    check_tensor("points_dist", points_dist, "B", "N", "N", dtypes=FLOATS)
    check_tensor("points_dist", points_dist, "B", "N", points_dist.shape[1])
    check_count("points_dist", points_dist.shape[1], "points")
    return farthest_by_distances(detached(points_dist), checked_int("num_points", num_points, 0, MAX_COUNT))


@operator("points.farthest", "_ _ 3")
def farthest_points(points: Tensor, samples: int) -> Tensor:
    """[B, N, 3] to [B, samples]."""
    return points.new_empty(points.shape[0], samples, dtype=torch.int32)


@operator("points.farthest", "_ N N")
def farthest_by_distances(distances: Tensor, samples: int) -> Tensor:
    """[B, N, N] to [B, samples]."""
    return distances.new_empty(distances.shape[0], samples, dtype=torch.int32)
