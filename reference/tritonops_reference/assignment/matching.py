"""Assigning anchors to ground truth by IoU."""

from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import edges_of, paired_iou

BELOW_LOW, BETWEEN = -1, -2
BACKGROUND, IGNORED = 0, -1


class _Survey(NamedTuple):
    """What each anchor knows once it has met every ground truth."""

    finite: Array
    best: Array  # its highest IoU, or -1 if there is no finite ground truth
    match: Array  # the first ground truth with that IoU
    claimant: Array  # the last ground truth that overlaps no anchor more, or -1


def match_boxes(gt_boxes: Array, anchors: Array, high: float, low: float, allow_low_quality: bool) -> Array:
    """For each anchor its best ground truth, the first of equals, or BELOW_LOW or BETWEEN by that IoU."""
    finite, best, match, claimant = _survey(gt_boxes, anchors, 0 if allow_low_quality else np.inf)
    matched = (claimant >= 0) | _reaches(best, high)
    verdicts = np.where(matched, match, np.where(_reaches(best, low), BETWEEN, BELOW_LOW))
    return np.where(finite & (best >= 0), verdicts, BELOW_LOW)


def max_iou_assign(
    gt_boxes: Array, anchors: Array, high: float, low: float, least_claim: float, claims: bool
) -> tuple[Array, Array]:
    """Counts ground truth from 1. A claim goes before the thresholds, and to the ground truth that made it."""
    finite, best, match, claimant = _survey(gt_boxes, anchors, least_claim if claims else np.inf)
    verdicts = np.where(_reaches(best, high), match + 1, np.where(_reaches(best, low), IGNORED, BACKGROUND))
    verdicts = np.where(claimant >= 0, claimant + 1, np.where(best >= 0, verdicts, BACKGROUND))
    return np.where(finite, verdicts, IGNORED), np.maximum(best, 0)


@np.errstate(all="ignore")
def _survey(gt_boxes: Array, anchors: Array, least_claim: float) -> _Survey:
    real = compute_type(gt_boxes, anchors).type
    truths, edges = (edges_of(boxes.astype(real), unordered=False) for boxes in (gt_boxes, anchors))
    best = np.full(len(anchors), -1, real)
    match, claimant = np.zeros(len(anchors), np.int64), np.full(len(anchors), -1, np.int64)
    for index in np.flatnonzero(~np.isnan(truths[0])):
        iou = paired_iou(truths[:, index, None], edges, inclusive=False)
        iou = np.where(iou > 0, iou, 0)
        match[iou > best], best = index, np.maximum(iou, best)
        peak = iou.max(initial=0)
        if _reaches(peak, least_claim):
            claimant[iou == peak] = index
    return _Survey(~np.isnan(edges[0]), best, match, claimant)


@np.errstate(over="ignore")
def _reaches(iou: Array, threshold: float) -> Array:
    return iou >= iou.dtype.type(threshold)
