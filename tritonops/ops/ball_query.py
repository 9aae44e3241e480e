"""The points within a radius of each centre."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, checked_float, checked_int, detached
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_clouds, check_points, checked_counts


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """`mmcv.ops.ball_query`: the first points within a radius of each centre.

    A point counts if its distance is in `[min_radius, max_radius)`, or is 0.

    Checking the counts of stacked clouds would cost a sync. So a negative count is read as 0, a cloud ends where its
    tensor does, and centres beyond the counts have an empty cloud.

    Args:
        min_radius: at least 0.
        max_radius: above `min_radius`.
        sample_num: the length of each list. A ball with fewer points repeats its first.
        xyz: `[B, N, 3]`, or stacked clouds `[N, 3]`.
        center_xyz: `[B, M, 3]`, or stacked `[M, 3]`.
        xyz_batch_cnt: for stacked clouds, the integers `[B]` of points in each.
        center_xyz_batch_cnt: likewise, of centres.

    Returns:
        int32 `[B, M, sample_num]`, where an empty ball is all 0, or all -1 if N is 0. Stacked, `[M, sample_num]`, where
        indices count from their cloud's start, and an empty ball is -1 and then zeros.
    """
    inner, outer = checked_float("min_radius", min_radius, 0), checked_float("max_radius", max_radius)
    if inner >= outer:
        raise ValueError(f"max_radius must be above min_radius, got {outer} and {inner}")
    samples = checked_int("sample_num", sample_num, 0, MAX_COUNT)
    if xyz_batch_cnt is None and center_xyz_batch_cnt is None:
        check_clouds("xyz", xyz, "center_xyz", center_xyz)
        return _ball_query(detached(xyz), detached(center_xyz), inner, outer, samples)
    names = "xyz", "center_xyz", "xyz_batch_cnt", "center_xyz_batch_cnt"
    counts = checked_counts(names[2:], xyz_batch_cnt, center_xyz_batch_cnt)
    check_points("xyz", xyz, "N")
    check_points("center_xyz", center_xyz, "M")
    check_one_device(names, (xyz, center_xyz, *counts))
    return stacked_ball_query(detached(xyz), detached(center_xyz), *counts, inner, outer, samples)


@operator("points.ball_query", "B _ 3, B _ 3")
def _ball_query(points: Tensor, centres: Tensor, min_radius: float, max_radius: float, samples: int) -> Tensor:
    """[B, N, 3] and [B, M, 3] to [B, M, samples]."""
    return points.new_empty(*centres.shape[:2], samples, dtype=torch.int32)


@operator("points.ball_query", "_ 3, _ 3, B, B")
def stacked_ball_query(
    points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor, min_radius: float, max_radius: float,
    samples: int,
) -> Tensor:  # fmt: skip
    """[N, 3] and [M, 3], which the counts [B] divide into clouds, to [M, samples]."""
    return points.new_empty(centres.shape[0], samples, dtype=torch.int32)
