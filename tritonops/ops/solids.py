"""Upright boxes in space, (x, y, z, dx, dy, dz, yaw)."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, detached
from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._detections import threshold_and_limit
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix
from tritonops.ops.nms import check_candidates, greedy_nms, rotated_nms


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """`mmcv.ops.boxes_overlap_bev`: the area that each two boxes share, seen from above.

    Args:
        boxes_a: `[N, 7]`. A box without a positive dx and dy gives 0, and one that isn't finite NaN.
        boxes_b: `[M, 7]`.

    Returns:
        `[N, M]`, float64 if either input is and float32 otherwise. It has no gradient.
    """
    return _matrix(boxes_a, boxes_b, footprints=True)


def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """`mmcv.ops.boxes_iou3d`: the IoU of each two boxes' volumes.

    A box without a positive dz gives 0 here, but its footprint still counts in `boxes_overlap_bev` and `nms3d`.

    Args:
        boxes_a: `[N, 7]`, whose z is their centre. A box without positive sides gives 0, and one that isn't finite NaN.
        boxes_b: `[M, 7]`.

    Returns:
        `[N, M]`, float64 if either input is and float32 otherwise. For a gradient, use `diff_iou_rotated_3d`.
    """
    return _matrix(boxes_a, boxes_b, footprints=False)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """`mmcv.ops.diff_iou_rotated_3d`: the IoU of 3D partners, for a loss.

    In the gradient, a face that lies on a face of the other box counts half.

    Args:
        box3d1: `[B, N, 7]`, whose z is their centre. Further numbers, such as a velocity, are passed over.
        box3d2: `[B, N, 7]` likewise.

    Returns:
        `[B, N]`, with the values and type of `boxes_iou3d`. Differentiable in both.
    """
    box3d1, box3d2 = _first_seven(box3d1), _first_seven(box3d2)
    check_tensor("box3d1", box3d1, "B", "N", 7)
    check_tensor("box3d2", box3d2, *box3d1.shape)
    check_one_device(("box3d1", "box3d2"), (box3d1, box3d2))
    return paired_solid_iou(box3d1, box3d2)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`mmcv.ops.nms3d`: `nms_rotated` of 3D boxes seen from above. It ignores z and dz, and makes one host sync.

    Args:
        boxes: `[N, 7]`.
        scores: `[N]`.
        iou_threshold: a box is suppressed at an IoU above it, so from 1 on none is.

    Returns:
        The int64 indices of the kept boxes, by falling score.
    """
    check_candidates(boxes, scores, numbers=7)
    centres, _, sides, _, yaws = detached(boxes).split([2, 1, 2, 1, 1], 1)
    footprints = torch.cat([centres, sides, yaws], 1)
    return rotated_nms(footprints, scores, *threshold_and_limit(iou_threshold), None, "clockwise")


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`mmcv.ops.nms3d_normal`: `nms3d` with every yaw taken as 0."""
    check_candidates(boxes, scores, numbers=7)
    centres, _, sides, _ = detached(boxes).to(compute_dtype(boxes)).split([2, 1, 2, 2], 1)
    corners = torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], 1)
    threshold, limit = threshold_and_limit(iou_threshold)
    return greedy_nms(corners, scores, threshold, max_output=limit)


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """`mmcv.ops.points_in_boxes_part`: the first box that holds each point.

    A box holds its top and bottom faces, but not its sides. What isn't finite is in no box, or holds no point.

    Args:
        points: `[B, M, 3]`.
        boxes: `[B, T, 7]`, whose z is their bottom.

    Returns:
        int32 `[B, M]`: the box's index, or -1.
    """
    return _containment(points, boxes, first_only=True)


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """`mmcv.ops.points_in_boxes_all`: all the boxes that hold each point.

    It is as `points_in_boxes_part`, but gives int32 `[B, M, T]`, which is 1 where a box holds a point.
    """
    return _containment(points, boxes, first_only=False)


def points_in_boxes_cpu(points: Tensor, boxes: Tensor) -> Tensor:
    """`mmcv.ops.points_in_boxes_cpu`: `points_in_boxes_all`, on any device."""
    return points_in_boxes_all(points, boxes)


def _first_seven(boxes: Tensor) -> Tensor:
    return boxes[..., :7] if isinstance(boxes, Tensor) and boxes.dim() == 3 and boxes.shape[2] > 7 else boxes


def _matrix(boxes_a: Tensor, boxes_b: Tensor, footprints: bool) -> Tensor:
    check_tensor("boxes_a", boxes_a, "N", 7)
    check_tensor("boxes_b", boxes_b, "M", 7)
    check_one_device(("boxes_a", "boxes_b"), (boxes_a, boxes_b))
    return solid_overlap(detached(boxes_a), detached(boxes_b), footprints)


def _containment(points: Tensor, boxes: Tensor, first_only: bool) -> Tensor:
    check_tensor("points", points, "B", "M", 3)
    check_tensor("boxes", boxes, points.shape[0], "T", 7)
    return points_in_solids(detached(points), detached(boxes), first_only)


@operator("boxes.solids", "_ 7, _ 7")
def solid_overlap(boxes1: Tensor, boxes2: Tensor, footprints: bool) -> Tensor:
    """[N, 7] and [M, 7] to [N, M]: the IoU of volumes, or the area that the `footprints` share."""
    return empty_matrix(boxes1, boxes2)


@operator("boxes.solids", "B N 7, B N 7")
def paired_solid_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """[B, N, 7] twice to [B, N]."""
    return boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.solids", "B N, B N 7, B N 7", kind="backward")
def _paired_solid_iou_backward(grad: Tensor, boxes: Tensor, others: Tensor) -> Tensor:
    return grad.new_empty(boxes.shape)


@operator("boxes.solids", "B _ 3, B _ 7")
def points_in_solids(points: Tensor, boxes: Tensor, first_only: bool) -> Tensor:
    """[B, M, 3] and [B, T, 7], whose z is their bottom, to flags [B, M, T], or each point's first box [B, M]."""
    return points.new_empty(*points.shape[:2], *([] if first_only else [boxes.shape[1]]), dtype=torch.int32)


differentiate_each_set(paired_solid_iou, _paired_solid_iou_backward, lambda grad: (grad,))
