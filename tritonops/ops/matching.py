"""Assigning anchors to ground truth."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float, detached, no_boxes_as
from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator


class MaxIoUAssignment(NamedTuple):
    gt_inds: Tensor
    max_overlaps: Tensor


def match_boxes(
    gt_boxes: Tensor,
    anchors: Tensor,
    high_threshold: float,
    low_threshold: float,
    allow_low_quality_matches: bool = False,
) -> Tensor:
    """torchvision's `Matcher` of `box_iou(gt_boxes, anchors)`, without that matrix. It makes no host sync.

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


def max_iou_assign(
    gt_boxes: Tensor,
    anchors: Tensor,
    pos_iou_thr: float,
    neg_iou_thr: float | Sequence[float],
    min_pos_iou: float = 0.0,
    match_low_quality: bool = True,
) -> MaxIoUAssignment:
    """MMDetection's `MaxIoUAssigner`, without the IoU matrix. It makes no host sync.

    A ground truth that isn't finite takes no part, and such an anchor is ignored. With no ground truth, every other
    anchor is background.

    Args:
        gt_boxes: `[G, 4]` as `(x1, y1, x2, y2)`.
        anchors: `[N, 4]` likewise.
        pos_iou_thr: an anchor whose highest IoU is at least this goes to that ground truth, the first of equals.
        neg_iou_thr: any other whose highest IoU is below this is background. Given a pair, that IoU must also be at
            least the first number.
        min_pos_iou: the least IoU of a low-quality match.
        match_low_quality: each ground truth in turn takes the anchors that it overlaps most, whoever had them.

    Returns:
        `gt_inds`, int64 `[N]`: one more than the ground truth's index, 0 for background, or -1 to ignore. And
        `max_overlaps`, `[N]`: each anchor's highest IoU, float64 if either input is and float32 otherwise.
    """
    gt_boxes, anchors = no_boxes_as(gt_boxes, 4), no_boxes_as(anchors, 4)
    check_tensor("gt_boxes", gt_boxes, "G", 4)
    check_tensor("anchors", anchors, "N", 4)
    high, (floor, low) = checked_float("pos_iou_thr", pos_iou_thr), _background_range(neg_iou_thr)
    claims = checked_float("min_pos_iou", min_pos_iou), checked_flag("match_low_quality", match_low_quality)
    gt_inds, overlaps = _max_iou_assign(detached(gt_boxes), detached(anchors), high, low, *claims)
    if floor > 0 and gt_boxes.shape[0]:
        gt_inds = gt_inds.masked_fill((gt_inds == 0) & (overlaps < floor), -1)
    return MaxIoUAssignment(gt_inds, overlaps)


def _background_range(neg_iou_thr: float | Sequence[float]) -> tuple[float, float]:
    if not isinstance(neg_iou_thr, tuple | list):
        return 0.0, checked_float("neg_iou_thr", neg_iou_thr)
    if len(neg_iou_thr) != 2:
        raise ValueError(f"neg_iou_thr must be a number or a pair, got {len(neg_iou_thr)} values")
    return checked_float("neg_iou_thr", neg_iou_thr[0]), checked_float("neg_iou_thr", neg_iou_thr[1])


@operator("assignment.matching", "_ 4, _ 4")
def _match_boxes(gt_boxes: Tensor, anchors: Tensor, high: float, low: float, allow_low_quality: bool) -> Tensor:
    return anchors.new_empty(anchors.shape[0], dtype=torch.int64)


@operator("assignment.matching", "_ 4, _ 4")
def _max_iou_assign(
    gt_boxes: Tensor, anchors: Tensor, high: float, low: float, least_claim: float, claims: bool
) -> tuple[Tensor, Tensor]:
    count, dtype = anchors.shape[0], compute_dtype(gt_boxes, anchors)
    return anchors.new_empty(count, dtype=torch.int64), anchors.new_empty(count, dtype=dtype)
