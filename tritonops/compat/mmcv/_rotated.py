"""MMCV's overlaps of rotated boxes, which are `(cx, cy, w, h, angle)` in radians."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor, checked_flag
from tritonops.ops.rotated import paired_rotated_overlap, rotated_overlap


def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """`mmcv.ops.box_iou_rotated`. A box without a positive width and height gives 0, and one that isn't finite NaN.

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
    """`mmcv.ops.diff_iou_rotated_2d`: the IoU of each box with its partner, for a loss.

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
