"""MMCV's overlaps of upright boxes."""

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor, checked_flag, checked_int, no_boxes_as
from tritonops._core.dtypes import compute_dtype
from tritonops.ops.overlap import box_overlap


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, offset: int = 0
) -> Tensor:
    """`mmcv.ops.bbox_overlaps`: the IoU or IoF of upright boxes. Where there is no area to divide by, it gives 0.

    Args:
        bboxes1: `[N, 4]` as `(x1, y1, x2, y2)`.
        bboxes2: `[M, 4]` likewise.
        mode: the intersection is divided by the union for `"iou"`, and by the area of `bboxes1`'s box for `"iof"`.
        aligned: measure each box against the one in the same row only.
        offset: 0 or 1, added to the length of every side.

    Returns:
        `[N, M]`, or `[N]` if `aligned`; float64 if either input is and float32 otherwise. Differentiable in both.
    """
    check_choice("mode", mode, ("iou", "iof"))
    bboxes1, bboxes2 = no_boxes_as(bboxes1, 4), no_boxes_as(bboxes2, 4)
    check_tensor("bboxes1", bboxes1, "N", 4)
    check_tensor("bboxes2", bboxes2, bboxes1.shape[0] if checked_flag("aligned", aligned) else "M", 4)
    check_one_device(("bboxes1", "bboxes2"), (bboxes1, bboxes2))
    if checked_int("offset", offset, 0, 1):
        dtype = compute_dtype(bboxes1, bboxes2)
        bboxes1, bboxes2 = _past_the_last_pixel(bboxes1.to(dtype)), _past_the_last_pixel(bboxes2.to(dtype))
    measure = "iou" if mode == "iou" else "first"
    if aligned:
        return box_overlap(bboxes1[:, None], bboxes2[:, None], measure, "xyxy", 0.0).flatten()
    return box_overlap(bboxes1, bboxes2, measure, "xyxy", 0.0)


def _past_the_last_pixel(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2], boxes[:, 2:] + 1], 1)
