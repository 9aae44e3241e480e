"""The overlap of rotated boxes.

`over` names what the intersection is divided by: the "union", or the area of the "first" or "second" box. `fmt` is one
of torchvision's rotated formats, or "clockwise" or "counterclockwise" for MMCV's (cx, cy, w, h, radians).
"""

from typing import Any

from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_one_device,
    check_tensor,
    checked_flag,
)
from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._detections import checked_dets, detections, threshold_and_limit
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix, swapped
from tritonops.ops.nms import rotated_nms


def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """`mmcv.ops.box_iou_rotated`: the IoU or IoF of rotated boxes, in radians.

    A box without a positive width and height gives 0, and one that isn't finite NaN.

    Args:
        bboxes1: `[N, 5]` as `(cx, cy, w, h, angle)`, in radians.
        bboxes2: `[M, 5]` likewise.
        mode: the intersection is divided by the union for `"iou"`, and by the area of `bboxes1`'s box for `"iof"`.
        aligned: measure each box against the one in the same row only.
        clockwise: whether a positive angle turns clockwise in the image, from the x axis towards the y axis.

    Returns:
        `[N, M]`, or `[N]` if `aligned`; float64 if either input is and float32 otherwise. Differentiable in both.
    """
    check_choice("mode", mode, ("iou", "iof"))
    check_tensor("bboxes1", bboxes1, "N", 5)
    check_tensor("bboxes2", bboxes2, bboxes1.shape[0] if checked_flag("aligned", aligned) else "M", 5)
    check_one_device(("bboxes1", "bboxes2"), (bboxes1, bboxes2))
    over, fmt = "union" if mode == "iou" else "first", radian_format(clockwise)
    if aligned:
        return paired_rotated_overlap(bboxes1[None], bboxes2[None], over, fmt).squeeze(0)
    return rotated_overlap(bboxes1, bboxes2, over, fmt)


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """`mmcv.ops.diff_iou_rotated_2d`: the IoU of rotated partners, for a loss.

    Args:
        box1: `[B, N, 5]` as `(cx, cy, w, h, angle)`, in radians and clockwise in the image.
        box2: `[B, N, 5]` likewise.

    Returns:
        `[B, N]`, with the values, types and gradients of `box_iou_rotated`.
    """
    check_tensor("box1", box1, "B", "N", 5)
    check_tensor("box2", box2, *box1.shape)
    check_one_device(("box1", "box2"), (box1, box2))
    return paired_rotated_overlap(box1, box2, "union", "clockwise")


def radian_format(clockwise: Any) -> str:
    return "clockwise" if checked_flag("clockwise", clockwise) else "counterclockwise"


def nms_rotated(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None, clockwise: bool = True
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.nms_rotated`: greedy NMS by `box_iou_rotated`. It makes one host sync.

    Args:
        dets: `[N, 5]` as `(cx, cy, w, h, angle)`, in radians.
        scores: `[N]`.
        iou_threshold: a box is suppressed at an IoU above it, so from 1 on none is.
        labels: `[N]` categories. If given, only boxes of the same category suppress each other.
        clockwise: whether a positive angle turns clockwise in the image.

    Returns:
        `[M, 6]` boxes as given with their scores, by falling score, and their int64 indices `[M]`.
    """
    dets = checked_dets(dets, scores, labels, 5)
    return detections(select_rotated, dets, scores, labels, -1, iou_threshold, clockwise, numbers=5)


def select_rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float, clockwise: bool = True
) -> tuple[Tensor, Tensor]:
    indices = rotated_nms(boxes, scores, *threshold_and_limit(iou_threshold, limit), idxs, radian_format(clockwise))
    return indices, scores[indices]


@operator("boxes.rotated", "... _ K, ... _ K")
def rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    """[..., N, K] and [..., M, K] to [..., N, M]."""
    return empty_matrix(boxes1, boxes2)


@operator("boxes.rotated", "... N M, ... N K, ... M K", kind="backward")
def _rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], boxes.shape[-1])


@operator("boxes.rotated", "* K, * K")
def paired_rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    """[B, N, K] twice to [B, N]."""
    return boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.rotated", "*, * K, * K", kind="backward")
def _paired_rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    return grad.new_empty(boxes.shape)


differentiate_each_set(
    rotated_overlap, _rotated_overlap_backward, lambda grad, over, fmt: (grad.mT, swapped(over), fmt)
)
differentiate_each_set(
    paired_rotated_overlap, _paired_rotated_overlap_backward, lambda grad, over, fmt: (grad, swapped(over), fmt)
)
