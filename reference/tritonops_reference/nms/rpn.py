"""Proposals from a feature pyramid, as in torchvision's region proposal network."""

import math
from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.exp import exp
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import best_first, greedy

MAX_LOG_GROWTH = math.log(1000 / 16)


@np.errstate(all="ignore")
def rpn_proposals(
    objectness: Array,
    deltas: Array,
    anchors: Array,
    image_sizes: Array,
    anchors_per_level: Sequence[int],
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    score_threshold: float,
    min_size: float,
) -> tuple[Array, Array, Array]:
    """Boxes [B, post_nms_top_n, 4] and probabilities, padded with zeros, and their number in each image."""
    real = compute_type(objectness, deltas, anchors).type
    images = len(objectness)
    levels = np.repeat(np.arange(len(anchors_per_level)), anchors_per_level)
    out_boxes, out_scores = np.zeros((images, post_nms_top_n, 4), real), np.zeros((images, post_nms_top_n), real)
    counts = np.zeros(images, np.int64)
    for image, logits in enumerate(objectness):
        logits = np.where(np.isfinite(logits), logits, -np.inf)
        chosen = _best_of_each_level(logits, anchors_per_level, pre_nms_top_n)
        logits, delta = logits[chosen], deltas[image, chosen].astype(real)
        extent = np.tile(image_sizes[image, ::-1].astype(real), 2)
        boxes = np.minimum(np.maximum(_decode(anchors[chosen].astype(real), delta), 0), extent)
        scores = (1 / (1 + exp(-logits.astype(np.float64)))).astype(real)

        passes = (boxes[:, 2:] - boxes[:, :2] >= real(min_size)).all(axis=1) & (scores >= real(score_threshold))
        passes &= np.isfinite(delta).all(axis=1) & np.isfinite(boxes).all(axis=1)
        order = best_first(logits)
        kept = greedy(boxes, order[passes[order]], iou_threshold, limit=post_nms_top_n, labels=levels[chosen])
        counts[image] = len(kept)
        out_boxes[image, : len(kept)], out_scores[image, : len(kept)] = boxes[kept], scores[kept]
    return out_boxes, out_scores, counts


def _best_of_each_level(logits: Array, anchors_per_level: Sequence[int], top: int) -> Array:
    """Indices, level by level. -inf is never among them."""
    chosen, start = [], 0
    for size in anchors_per_level:
        level = logits[start : start + size]
        # Only what reaches the level's `top`th value needs sorting.
        contenders = np.flatnonzero(level >= np.partition(level, -top)[-top]) if size > top else np.arange(size)
        chosen.append(start + contenders[best_first(level[contenders], -np.inf)[:top]])
        start += size
    return np.concatenate(chosen)


def _decode(anchors: Array, deltas: Array) -> Array:
    sizes = anchors[:, 2:] - anchors[:, :2]
    centres = deltas[:, :2] * sizes + (anchors[:, :2] + sizes / 2)
    sizes = exp(np.minimum(deltas[:, 2:], deltas.dtype.type(MAX_LOG_GROWTH))) * sizes
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
