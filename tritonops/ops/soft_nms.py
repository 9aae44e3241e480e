"""Soft-NMS, and TensorFlow's function that offers it beside greedy NMS."""

import math

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_tensor,
    checked_float,
    checked_int,
    detached,
)
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.wrapper import operator, unknown_size
from tritonops.ops._detections import Boxes, also_as_iou_thr, detections, is_inclusive, reached_threshold
from tritonops.ops.nms import MAX_BOXES, check_candidates, greedy_nms


def non_max_suppression_with_scores(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    soft_nms_sigma: float = 0.0,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`tf.image.non_max_suppression_with_scores`: greedy NMS, or Gaussian soft-NMS. It makes one host sync.

    Args:
        boxes: `[N, 4]` as two opposite corners `(y, x, y, x)`.
        scores: `[N]`.
        max_output_size: the most boxes to select.
        iou_threshold: in [0, 1]. Greedy NMS suppresses above it; soft-NMS doesn't use it.
        score_threshold: boxes whose score isn't, or is no longer, above it are dropped.
        soft_nms_sigma: if positive, each selection multiplies the other positive scores by
            `exp(-iou ** 2 / (2 * soft_nms_sigma))`.
        name: TensorFlow's name for the node; not used.

    Returns:
        int32 indices `[M]` in the order of selection, and the scores `[M]` that they had then, without a gradient.
    """
    check_candidates(boxes, scores, score_types=FLOATS)
    limit = min(checked_int("max_output_size", max_output_size), MAX_BOXES)
    iou_threshold = checked_float("iou_threshold", iou_threshold, 0, 1)
    floor, sigma = checked_float("score_threshold", score_threshold), checked_float("soft_nms_sigma", soft_nms_sigma, 0)
    boxes, scores = detached(boxes), scores.detach()
    if sigma > 0:
        decay = "gaussian", 0.0, 2 * sigma
        indices, selected = decayed_nms(boxes, scores, None, limit, decay, floor, strict_threshold=True, unordered=True)
    else:
        indices = greedy_nms(boxes, scores, iou_threshold, max_output=limit, score_threshold=floor, unordered=True)
        selected = scores[indices].to(compute_dtype(scores))
    return indices.int(), selected


def decayed_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    max_output: int | None,
    decay: tuple[str, float, float],
    score_threshold: float,
    *,
    strict_threshold: bool = False,
    inclusive: bool = False,
    unordered: bool = False,
) -> tuple[Tensor, Tensor]:
    """Every library's soft-NMS: indices and decayed scores. `decay` is the method, its IoU threshold and its sigma.

    A score below `score_threshold` is dropped after the first selection. With `strict_threshold`, it must be above
    from the start. The corners are as in `greedy_nms`.
    """
    return _soft_nms(boxes, scores, idxs, max_output, *decay, score_threshold, strict_threshold, inclusive, unordered)


@also_as_iou_thr
def soft_nms(
    boxes: Boxes,
    scores: Boxes,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Boxes, Boxes]:
    """`mmcv.ops.soft_nms`: each selected box lowers the scores of those it overlaps. It makes one host sync.

    As in MMCV, the first box is never tested against `min_score`. In MMCV's `batched_nms` that is the first box of all,
    not of each category.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. If it is a NumPy array, so are the results.
        scores: `[N]`.
        iou_threshold: `"naive"` and `"linear"` act at an IoU of at least this.
        sigma: the width of `"gaussian"`.
        min_score: after each selection, boxes with a lower score are dropped.
        method: the factor on a positive score: 0 for `"naive"`, `1 - iou` for `"linear"`, and `exp(-iou ** 2 / sigma)`
            for `"gaussian"`.
        offset: 0 or 1, added to the length of every side.

    Returns:
        `[M, 5]` boxes with their decayed scores, in the order of selection, and their int64 indices `[M]`.
    """
    return detections(select_softly, boxes, scores, None, -1, iou_threshold, sigma, min_score, method, offset)


def select_softly(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    limit: int | None,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    check_choice("method", method, ("naive", "linear", "gaussian"))
    check_tensor("scores", scores, "N", dtypes=FLOATS)
    iou_threshold, sigma = reached_threshold(iou_threshold), checked_float("sigma", sigma, 0)
    if method == "gaussian" and sigma == 0:
        raise ValueError("sigma must be positive with method 'gaussian', got 0")
    floor, inclusive = checked_float("min_score", min_score), is_inclusive(offset)
    decay = method, iou_threshold, sigma
    return decayed_nms(detached(boxes), detached(scores), idxs, limit, decay, floor, inclusive=inclusive)


@operator("nms.soft_nms", "N 4, N, N", syncs=True)
def _soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    max_output: int | None,
    method: str,
    iou_threshold: float,
    sigma: float,
    score_threshold: float,
    strict_threshold: bool,
    inclusive: bool,
    unordered: bool,
) -> tuple[Tensor, Tensor]:
    selected = unknown_size()
    return boxes.new_empty(selected, dtype=torch.int64), boxes.new_empty(selected, dtype=compute_dtype(scores))
