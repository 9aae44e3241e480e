"""The nearest points to each centre."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_flag, checked_int, detached
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import check_clouds, check_points, checked_counts

MAX_NEAREST = 512


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`mmcv.ops.knn`: the `k` nearest points to each centre, nearest first. Ties go to the lowest index.

    Args:
        k: from 1 to 512.
        xyz: `[B, N, 3]`.
        center_xyz: `[B, M, 3]`. The default is `xyz`.
        transposed: both are `[B, 3, ...]` instead.

    Returns:
        int32 `[B, k, M]`. Where there are too few finite points the rest is 0, or -1 if N is 0.
    """
    k, center_xyz = checked_int("k", k, 1, MAX_NEAREST), xyz if center_xyz is None else center_xyz
    if checked_flag("transposed", transposed):
        check_tensor("xyz", xyz, "B", 3, "N")
        check_tensor("center_xyz", center_xyz, xyz.shape[0], 3, "M")
        xyz, center_xyz = xyz.mT, center_xyz.mT
    check_clouds("xyz", xyz, "center_xyz", center_xyz)
    return _knn(detached(xyz), detached(center_xyz), k)


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.three_nn`: the three nearest sources to each target. They are found as in `knn`.

    Args:
        target: `[B, M, 3]`.
        source: `[B, N, 3]`.

    Returns:
        Distances with the type of `target` and no gradient, and int32 indices, both `[B, M, 3]`. A neighbour that is
        missing is infinitely far.
    """
    check_clouds("target", target, "source", source)
    return _three_nn(detached(source), detached(target))


def stack_three_nn(
    unknown: Tensor, unknown_batch_cnt: Tensor, known: Tensor, known_batch_cnt: Tensor
) -> tuple[Tensor, Tensor]:
    """`three_nn` of stacked clouds, as in OpenPCDet.

    Args:
        unknown: the targets, `[M, 3]`.
        unknown_batch_cnt: the integers `[B]` of targets in each cloud. They are read as in `ball_query`.
        known: the sources, `[N, 3]`.
        known_batch_cnt: likewise, of sources.

    Returns:
        Distances with the type of `unknown` and no gradient, and int32 indices into all of `known`, both `[M, 3]`. A
        missing neighbour is infinitely far. Its index is that of its cloud's first source, or -1 in an empty cloud.
    """
    names = "unknown", "known", "unknown_batch_cnt", "known_batch_cnt"
    check_points("unknown", unknown, "M")
    check_points("known", known, "N")
    counts = checked_counts(names[2:], unknown_batch_cnt, known_batch_cnt)
    check_one_device(names, (unknown, known, *counts))
    return stacked_three_nn(detached(known), detached(unknown), counts[1], counts[0])


@operator("points.nearest", "B _ 3, B _ 3")
def _knn(points: Tensor, centres: Tensor, k: int) -> Tensor:
    """[B, N, 3] and [B, M, 3] to [B, k, M]."""
    return points.new_empty(centres.shape[0], k, centres.shape[1], dtype=torch.int32)


@operator("points.nearest", "B _ 3, B _ 3")
def _three_nn(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, 3] and [B, M, 3] to distances and indices, both [B, M, 3]."""
    return centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)


@operator("points.nearest", "_ 3, _ 3, B, B")
def stacked_three_nn(
    points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """[N, 3] and [M, 3], which the counts [B] divide into clouds, to distances and indices, both [M, 3]."""
    return centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)
