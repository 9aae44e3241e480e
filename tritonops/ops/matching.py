"""Assigning anchors to ground truth."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float
from tritonops._core.wrapper import operator


def match_boxes(
    gt_boxes: Tensor,
    anchors: Tensor,
    high_threshold: float,
    low_threshold: float,
    allow_low_quality_matches: bool = False,
) -> Tensor:
    """torchvision's `Matcher` of `box_iou(gt_boxes, anchors)`, without that matrix and with no host sync.

    A box that isn't finite takes no part. With no ground truth, every anchor gets -1.

    Args:
        gt_boxes: `[G, 4]` as `(x1, y1, x2, y2)`.
        anchors: `[N, 4]` likewise.
        high_threshold: an anchor whose highest IoU is at least this is matched.
        low_threshold: one whose highest IoU is below this is background. At most `high_threshold`.
        allow_low_quality_matches: also match every anchor that some ground truth overlaps as well as any.

    Returns:
        int64 `[N]`: the index of the best ground truth, the first of equals; -1 for background; -2 in between.
    """
    check_tensor("gt_boxes", gt_boxes, "G", 4)
    check_tensor("anchors", anchors, "N", 4)
    high = checked_float("high_threshold", high_threshold)
    low = checked_float("low_threshold", low_threshold, high=high)
    return _match_boxes(
        gt_boxes, anchors, high, low, checked_flag("allow_low_quality_matches", allow_low_quality_matches)
    )


@operator("assignment.matching")
def _match_boxes(gt_boxes: Tensor, anchors: Tensor, high: float, low: float, allow_low_quality: bool) -> Tensor:
    return anchors.new_empty(anchors.shape[0], dtype=torch.int64)
