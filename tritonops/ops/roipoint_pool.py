"""The first points in each box, with their features."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_int, detached
from tritonops._core.dtypes import FLOATS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count, check_points


def roipoint_pool3d(
    points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int = 512
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.RoIPointPool3d`: the first points in each box, with their features.

    A box holds points as in `points_in_boxes_all`. One with too few goes through them again, and one with none gives
    zeros. As in MMCV, a backward pass through the result raises an error.

    Args:
        points: `[B, N, 3]`.
        point_features: `[B, N, C]`.
        boxes3d: `[B, M, 7]`, whose z is their bottom.
        num_sampled_points: how many to take from each box.

    Returns:
        `[B, M, num_sampled_points, 3 + C]` with the type of `point_features`: each point's position and then its
        features. And int32 `[B, M]`, which is 1 for an empty box.
    """
    check_points("points", points, "B", "N")
    check_tensor("point_features", point_features, *points.shape[:2], "C", dtypes=FLOATS)
    check_tensor("boxes3d", boxes3d, points.shape[0], "M", 7, dtypes=FLOATS)
    check_one_device(("points", "point_features", "boxes3d"), (points, point_features, boxes3d))
    samples = checked_int("num_sampled_points", num_sampled_points, 0, MAX_COUNT)
    check_count("boxes3d and num_sampled_points", boxes3d.shape[0] * boxes3d.shape[1] * samples, "samples in all")
    return _roipoint_pool3d(points, point_features, detached(boxes3d), samples)


@operator("points.roipoint_pool", "B N 3, B N _, B _ 7")
def _roipoint_pool3d(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    pooled = features.new_empty(*boxes.shape[:2], samples, 3 + features.shape[2])
    return pooled, features.new_empty(boxes.shape[:2], dtype=torch.int32)
