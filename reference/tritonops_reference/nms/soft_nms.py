"""Soft-NMS (Bodla et al., 2017): overlapping boxes lose score instead of being removed."""

import math

import numpy as np

from tritonops_reference.common.exp import exp_in_own_type
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import edges_of, paired_iou


@np.errstate(all="ignore")
def soft_nms(
    boxes: Array,
    scores: Array,
    idxs: Array | None,
    max_output: int | None,
    method: str,
    iou_threshold: float,
    sigma: float,
    score_threshold: float,
    strict_threshold: bool,
    inclusive: bool,
    unordered: bool,
) -> tuple[Array, Array]:
    """Indices in the order of selection, and the scores they had then.

    MMCV drops scores below `score_threshold`, but only after the first selection. With `strict_threshold`, as in
    TensorFlow, they must be above it from the start. `inclusive` and `unordered` are as in `Geometry`.
    """
    edges, scores = edges_of(boxes, unordered), scores.astype(compute_type(scores))
    floor = scores.dtype.type(score_threshold)
    remaining = np.flatnonzero(scores > floor) if strict_threshold else np.arange(len(scores))
    selected: list[int] = []
    while len(remaining) and len(selected) != max_output:
        best = remaining[np.argmax(scores[remaining])]  # the first of equals, and NaN before all
        selected.append(best)
        remaining = remaining[remaining != best]

        rivals = remaining[scores[remaining] > 0]  # decay would raise a negative score
        if idxs is not None:
            rivals = rivals[idxs[rivals] == idxs[best]]
        iou = paired_iou(edges[:, best, None], edges.take(rivals, axis=1), inclusive)
        weight = _weight(iou, method, iou_threshold, sigma).astype(scores.dtype)
        scores[rivals] = np.where(weight == 0, 0, scores[rivals] * weight)
        remaining = remaining[scores[remaining] > floor if strict_threshold else ~(scores[remaining] < floor)]
    indices = np.array(selected, np.int64)
    return indices, scores[indices]


def _weight(iou: Array, method: str, iou_threshold: float, sigma: float) -> Array:
    if method == "gaussian":
        return np.where(iou > 0, exp_in_own_type(-np.square(iou * iou.dtype.type(1 / math.sqrt(sigma)))), 1)
    return np.where(iou >= iou.dtype.type(iou_threshold), 1 - iou if method == "linear" else 0, 1)
