"""Assigning anchors to ground truth by IoU."""

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import edges_of, paired_iou

BELOW_LOW, BETWEEN = -1, -2


@np.errstate(all="ignore")
def match_boxes(gt_boxes: Array, anchors: Array, high: float, low: float, allow_low_quality: bool) -> Array:
    """For each anchor its best ground truth, the first of equals, or BELOW_LOW or BETWEEN by that IoU."""
    real = compute_type(gt_boxes, anchors).type
    truths, edges = (edges_of(boxes.astype(real), unordered=False) for boxes in (gt_boxes, anchors))
    finite = ~np.isnan(edges[0])
    best, matches = np.full(len(anchors), -1, real), np.zeros(len(anchors), np.int64)
    promoted = np.zeros(len(anchors), bool)
    for index in np.flatnonzero(~np.isnan(truths[0])):
        iou = paired_iou(truths[:, index, None], edges, inclusive=False)
        iou = np.where(iou > 0, iou, 0)
        matches[iou > best], best = index, np.maximum(iou, best)
        if allow_low_quality:
            promoted |= iou == iou.max(initial=0)
    verdicts = np.where(promoted | (best >= real(high)), matches, np.where(best >= real(low), BETWEEN, BELOW_LOW))
    return np.where(finite & (best >= 0), verdicts, BELOW_LOW)
