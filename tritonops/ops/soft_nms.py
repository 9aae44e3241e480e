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
        indices, selected = soft_nms(boxes, scores, None, limit, "gaussian", 0.0, 2 * sigma, floor, False, True)
    else:
        indices = greedy_nms(boxes, scores, iou_threshold, max_output=limit, score_threshold=floor, corners="unordered")
        selected = scores[indices].to(compute_dtype(scores))
    return indices.int(), selected


@operator("nms.soft_nms", syncs=True)
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    max_output: int | None,
    method: str,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    inclusive: bool,
    tensorflow: bool,
) -> tuple[Tensor, Tensor]:
    """Indices and decayed scores, under MMCV's rules or TensorFlow's: the reference says how they differ."""
    selected = unknown_size()
    return boxes.new_empty(selected, dtype=torch.int64), boxes.new_empty(selected, dtype=compute_dtype(scores))
