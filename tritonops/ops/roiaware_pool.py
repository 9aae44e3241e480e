"""The features of points, pooled over a grid of cells in each box."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor, checked_int, detached
from tritonops._core.dtypes import FLOATS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count, check_points, checked_triple

MODES = "max", "avg"
MAX_SIDE = 1024


def roiaware_pool3d(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: int | Sequence[int],
    max_pts_per_voxel: int = 128, mode: str = "max",
) -> Tensor:  # fmt: skip
    """`mmcv.ops.RoIAwarePool3d`: divides each box into cells, and pools the features of each cell's points.

    A box holds points as in `points_in_boxes_all`. An empty cell gives 0. Of equal maxima the first point gets the
    gradient. NaN and `-inf` never win, so a cell that has nothing else gives 0 too. Both passes repeat bit for bit.

    Args:
        rois: `[R, 7]`, whose z is their bottom.
        pts: `[N, 3]`.
        pts_feature: `[N, C]`.
        out_size: the cells along a box's own x, y and z, or along all three. At most 1,024 each.
        max_pts_per_voxel: as in MMCV, a cell pools its first `max_pts_per_voxel - 1` points.
        mode: `"max"` or `"avg"`.

    Returns:
        `[R, X, Y, Z, C]` with the type of `pts_feature`. Differentiable in `pts_feature`.
    """
    return pooled_with_indices(rois, pts, pts_feature, out_size, max_pts_per_voxel, mode)[0]


def pooled_with_indices(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: int | Sequence[int], max_pts_per_voxel: int, mode: str,
    margin: float = 0.0, lists_members: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    check_tensor("rois", rois, "R", 7, dtypes=FLOATS)
    check_points("pts", pts, "N")
    check_tensor("pts_feature", pts_feature, pts.shape[0], "C", dtypes=FLOATS)
    check_one_device(("rois", "pts", "pts_feature"), (rois, pts, pts_feature))
    check_choice("mode", mode, MODES)
    size = checked_triple("out_size", out_size, 1, MAX_SIDE)
    check_count("rois and out_size", rois.shape[0] * math.prod(size), "cells in all")
    capacity = checked_int("max_pts_per_voxel", max_pts_per_voxel, 1, MAX_COUNT) - 1
    options = size, capacity, mode == "max", margin, lists_members
    return _roiaware_pool3d(detached(rois), detached(pts), pts_feature, *options)


@operator("points.roiaware_pool", "_ 7, N 3, N _")
def _roiaware_pool3d(
    boxes: Tensor, points: Tensor, features: Tensor, size: Sequence[int], capacity: int, takes_max: bool, margin: float,
    lists_members: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """For each cell: its features, its number of points, its last point or -1, the point that gave each maximum or -1,
    and if it `lists_members`, its points and then zeros. A point within `margin` of a side joins the cell there.
    """
    shape, channels = (boxes.shape[0], *size), features.shape[1]
    return (
        features.new_empty(*shape, channels),
        features.new_empty(shape, dtype=torch.int32),
        features.new_empty(shape, dtype=torch.int32),
        features.new_empty(*shape, channels if takes_max else 0, dtype=torch.int32),
        features.new_empty(*shape, capacity if lists_members else 0, dtype=torch.int32),
    )


@operator("points.roiaware_pool", "R X Y Z C, R 7, _ 3, R X Y Z, R X Y Z, R X Y Z C", kind="backward")
def roiaware_pool3d_backward(
    grad: Tensor, boxes: Tensor, points: Tensor, counts: Tensor, lasts: Tensor, winners: Tensor | None, margin: float
) -> Tensor:
    """Of a maximum if there are `winners`, and otherwise of a mean."""
    return grad.new_empty(points.shape[0], grad.shape[4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    boxes, points, _, _, _, takes_max, ctx.margin, _ = inputs
    ctx.save_for_backward(boxes, points, *output[1:3], output[3] if takes_max else None)
    ctx.set_materialize_grads(False)  # or autograd fills a gradient for each of the indices with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_index_grads: None) -> tuple[Tensor | None, ...]:
    arguments = *ctx.saved_tensors, ctx.margin
    return None, None, None if grad is None else roiaware_pool3d_backward(grad, *arguments)


_roiaware_pool3d.register_autograd(_differentiate, _save)
