"""Soft-NMS, and TensorFlow's function that offers it beside greedy NMS."""

import math

import torch
from torch import Tensor

from tritonops._core.checks import checked_float, checked_int, detached
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.wrapper import operator, unknown_size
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


@operator("nms.soft_nms", syncs=True)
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
