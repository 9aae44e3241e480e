"""The nearest points to each centre."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_int, detached
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import check_clouds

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


@operator("points.nearest", "B _ 3, B _ 3")
def _knn(points: Tensor, centres: Tensor, k: int) -> Tensor:
    """[B, N, 3] and [B, M, 3] to [B, k, M]."""
    return points.new_empty(centres.shape[0], k, centres.shape[1], dtype=torch.int32)


@operator("points.nearest", "B _ 3, B _ 3")
def _three_nn(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, 3] and [B, M, 3] to distances and indices, both [B, M, 3]."""
    return centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)
