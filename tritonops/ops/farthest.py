"""Farthest point sampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_one_device,
    check_tensor,
    checked_host_values,
    checked_int,
    checked_items,
    detached,
)
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count, check_points, is_sequence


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


def stack_farthest_point_sample(xyz: Tensor, xyz_batch_cnt: Tensor, npoint: int | Sequence[int] | Tensor) -> Tensor:
    """`furthest_point_sample` of stacked clouds, as in OpenPCDet.

    Args:
        xyz: `[N, 3]`.
        xyz_batch_cnt: the integers `[B]` of points in each cloud. They are read as in `ball_query`.
        npoint: how many to take from each cloud, as one number or B of them. A tensor on a GPU costs a sync.

    Returns:
        int32 `[sum of npoint]`, cloud after cloud, which index all of `xyz`. A cloud with too few points repeats its
        first, and one with none gives -1.
    """
    check_points("xyz", xyz, "N")
    check_tensor("xyz_batch_cnt", xyz_batch_cnt, "B", dtypes=INTEGERS)
    check_one_device(("xyz", "xyz_batch_cnt"), (xyz, xyz_batch_cnt))
    clouds = xyz_batch_cnt.shape[0]
    if is_sequence(npoint):
        items = checked_items("npoint", npoint.tolist() if isinstance(npoint, Tensor) else npoint)
        numbers = [checked_int("npoint", item, 0, MAX_COUNT) for item in items]
        if len(numbers) != clouds:
            raise ValueError(f"npoint must have a number for each of the {clouds} clouds, got {len(numbers)}")
        sample_counts, samples = checked_host_values("npoint", numbers, torch.int32, xyz.device), sum(numbers)
    else:
        each = checked_int("npoint", npoint, 0, MAX_COUNT)
        sample_counts, samples = xyz.new_full((clouds,), each, dtype=torch.int32), clouds * each
    check_count("npoint", samples, "samples in all")
    return stacked_farthest_points(detached(xyz), xyz_batch_cnt, sample_counts, samples)


@operator("points.farthest", "_ _ 3")
def farthest_points(points: Tensor, samples: int) -> Tensor:
    """[B, N, 3] to [B, samples]."""
    return points.new_empty(points.shape[0], samples, dtype=torch.int32)


@operator("points.farthest", "_ N N")
def farthest_by_distances(distances: Tensor, samples: int) -> Tensor:
    """[B, N, N] to [B, samples]."""
    return distances.new_empty(distances.shape[0], samples, dtype=torch.int32)


@operator("points.farthest", "_ 3, B, B")
def stacked_farthest_points(points: Tensor, point_counts: Tensor, sample_counts: Tensor, samples: int) -> Tensor:
    """[N, 3] to [samples], both of which the counts [B] divide into clouds. What is left over is -1."""
    return points.new_empty(samples, dtype=torch.int32)
