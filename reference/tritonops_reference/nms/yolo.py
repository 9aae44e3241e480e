"""YOLO's final detections."""

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms._fast_nms import fast_nms
from tritonops_reference.nms.nms import best_first, greedy


@np.errstate(all="ignore")
def yolo_detections(
    prediction: Array,
    allowed: Array | None,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    max_output: int,
    rotated: bool,
) -> tuple[Array, Array, Array]:
    """Rows [B, max_output, 6 + extra] padded with zeros, their anchors padded with -1, and each image's count."""
    real = compute_type(prediction).type
    images, channels, _ = prediction.shape
    rows = np.zeros((images, max_output, 2 + channels - classes), real)
    kept_anchors = np.full((images, max_output), -1, np.int64)
    for image, values in enumerate(prediction):
        centres, sizes, scores, extras = np.split(values.astype(real).T, [2, 4, 4 + classes], axis=1)
        anchor, label = _candidates(scores, real(score_threshold), multi_label)
        if allowed is not None:
            anchor, label = anchor[allowed[label]], label[allowed[label]]
        halves = [centres, sizes] if rotated else [centres - sizes / 2, centres + sizes / 2]
        boxes = np.concatenate(halves, axis=1)[anchor]
        order = best_first(scores[anchor, label])[:max_candidates]
        if rotated:
            oriented = np.column_stack([boxes[order], values[-1, anchor[order]].astype(real)])
            kept = order[
                fast_nms(oriented, np.zeros_like(order) if agnostic else label[order], iou_threshold, max_output)
            ]
        else:
            kept = greedy(boxes, order, iou_threshold, limit=max_output, labels=None if agnostic else label)
        anchor, label = anchor[kept], label[kept]
        rows[image, : len(kept)] = np.column_stack([boxes[kept], scores[anchor, label], label, extras[anchor]])
        kept_anchors[image, : len(kept)] = anchor
    return rows, kept_anchors, (kept_anchors >= 0).sum(axis=1, dtype=np.int64)


def _candidates(scores: Array, threshold: np.floating, multi_label: bool) -> tuple[Array, Array]:
    """The anchors and classes that pass, from `scores` [anchors, classes]."""
    passes = scores > threshold
    if multi_label:
        return np.divmod(np.flatnonzero(passes), scores.shape[1])
    anchor = np.flatnonzero(passes.any(axis=1))
    return anchor, np.where(passes[anchor], scores[anchor], -np.inf).argmax(axis=1)
