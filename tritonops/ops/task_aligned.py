"""Task-aligned assignment of a dense head's anchors to objects, as in TOOD and YOLO."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, checked_int, detached
from tritonops._core.dtypes import FLOATS, INTEGERS, compute_dtype
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator

MAX_TOPK = 1024  # a program holds that many in registers
_MASK_TYPES = (*FLOATS, *INTEGERS, torch.bool)


class Assignment(NamedTuple):
    """For each anchor. One that is background has the label, box and index of its image's first object."""

    target_labels: Tensor
    target_bboxes: Tensor
    target_scores: Tensor
    fg_mask: Tensor
    target_gt_idx: Tensor


def task_aligned_assign(
    pd_scores: Tensor,
    pd_bboxes: Tensor,
    anc_points: Tensor,
    gt_labels: Tensor,
    gt_bboxes: Tensor,
    mask_gt: Tensor,
    *,
    topk: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    topk2: int | None = None,
    min_side: float = 16.0,
    small_side: float | None = None,
    eps: float = 1e-9,
) -> Assignment:
    """Ultralytics' `TaskAlignedAssigner`, upright or rotated. It needs no objects x anchors tensor and no host sync.

    Each object chooses, among the anchors inside it, the `topk` of the highest metric `score ** alpha * IoU ** beta`.
    An anchor that several choose goes to the object around it that it overlaps most. Ties go to the lowest index, and
    a metric of 0 is never chosen.

    Those overlaps are compared in float32. An anchor's score for its object's class is its metric, scaled so that
    the object's highest metric becomes its highest IoU. A background anchor has scores of 0, and the label, box and
    index of its image's first object. With `G = 0` its label is `classes`.

    Args:
        pd_scores: `[B, A, classes]`, probabilities.
        pd_bboxes: `[B, A, 4]` as `(x1, y1, x2, y2)`, measured by complete IoU; or `[B, A, 5]` as
            `(cx, cy, w, h, radians)`, measured by ProbIoU.
        anc_points: `[A, 2]` as `(x, y)`.
        gt_labels: `[B, G, 1]`. An object whose label is not a class is padding.
        gt_bboxes: `[B, G, 4]` or `[B, G, 5]`, like `pd_bboxes`.
        mask_gt: `[B, G, 1]`, 0 for padding.
        topk: the anchors that an object chooses, from 1 to 1,024.
        alpha: the score's exponent, not negative.
        beta: the IoU's exponent, not negative.
        topk2: if it differs from `topk`, each object finally keeps only this many of its anchors.
        min_side: a shorter side of an object counts as this long, for which anchors are inside it.
        small_side: if given, only a side that is also shorter than this does. Before 8.4.128 Ultralytics had 8.
        eps: added to an object's highest metric where the target scores are divided by it.

    Returns:
        int64 labels `[B, A]`, boxes like `pd_bboxes`, scores like `pd_scores`, a bool mask `[B, A]` of the foreground,
        and int64 indices `[B, A]` of the objects. Floats are float32, or float64 if an input is. There is no gradient.
    """
    check_tensor("pd_scores", pd_scores, "B", "A", "classes", dtypes=FLOATS)
    images, anchors, _ = pd_scores.shape
    check_tensor("pd_bboxes", pd_bboxes, images, anchors, "4 or 5")
    numbers = pd_bboxes.shape[2]
    if numbers not in (4, 5):
        raise ValueError(f"pd_bboxes must have 4 or 5 numbers for each box, got shape {list(pd_bboxes.shape)}")
    check_tensor("anc_points", anc_points, anchors, 2)
    check_tensor("gt_bboxes", gt_bboxes, images, "G", numbers)
    objects = gt_bboxes.shape[1]
    check_tensor("gt_labels", gt_labels, images, objects, 1)
    check_tensor("mask_gt", mask_gt, images, objects, 1, dtypes=_MASK_TYPES)
    if unusual((anchors >= 2**30) | (images * objects >= 2**31), "2**30 anchors or 2**31 objects"):
        raise ValueError(
            f"anc_points must have under 2**30 anchors and gt_bboxes under 2**31 objects, "
            f"got {anchors} and {images * objects}"
        )
    topk = checked_int("topk", topk, 1, MAX_TOPK)
    topk2 = topk if topk2 is None else checked_int("topk2", topk2, 1, MAX_TOPK)
    min_side = checked_float("min_side", min_side, 0, sys.float_info.max)
    small_side = min_side if small_side is None else checked_float("small_side", small_side, 0, sys.float_info.max)
    results = _task_aligned_assign(
        detached(pd_scores),
        detached(pd_bboxes),
        detached(anc_points),
        detached(gt_labels),
        detached(gt_bboxes),
        detached(mask_gt),
        topk,
        None if topk2 == topk else topk2,
        checked_float("alpha", alpha, 0, 1e6),
        checked_float("beta", beta, 0, 1e6),
        min_side,
        min(small_side, min_side),
        checked_float("eps", eps, 0, 1),
    )
    return Assignment(*results)


@operator("assignment.task_aligned", "B A _, B A K, A 2, B G 1, B G K, B G 1")
def _task_aligned_assign(
    pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor, gt_bboxes: Tensor, mask_gt: Tensor,
    topk: int, topk2: int | None, alpha: float, beta: float, min_side: float, small_side: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    dtype, each = compute_dtype(pd_scores, pd_bboxes, anc_points, gt_bboxes), pd_scores.shape[:2]
    return (
        pd_scores.new_empty(each, dtype=torch.int64),
        pd_scores.new_empty(pd_bboxes.shape, dtype=dtype),
        pd_scores.new_empty(pd_scores.shape, dtype=dtype),
        pd_scores.new_empty(each, dtype=torch.bool),
        pd_scores.new_empty(each, dtype=torch.int64),
    )
