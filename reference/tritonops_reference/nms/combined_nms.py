"""TensorFlow's multi-class NMS."""

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.nms.nms import best_first, nms


def combined_nms(
    boxes: Array,
    scores: Array,
    max_per_class: int,
    max_output: int,
    iou_threshold: float,
    score_threshold: float,
    clip: bool,
) -> tuple[Array, Array, Array, Array]:
    """NMS in each class of `scores` [B, N, C], then each image's best `max_output` survivors, padded with zeros."""
    images, count, classes = scores.shape
    boxes = np.broadcast_to(boxes, (images, count, classes, 4))
    out_boxes = np.zeros((images, max_output, 4), compute_type(boxes))
    out_scores = np.zeros((images, max_output), compute_type(scores))
    out_classes, counts = np.zeros((images, max_output), np.float32), np.zeros(images, np.int32)
    for image in range(images):
        found, floor = np.empty((2, 0), np.int64), score_threshold
        for label in range(classes):
            column = boxes[image, :, label], scores[image, :, label]
            kept = nms(*column, iou_threshold, min(max_per_class, max_output), score_threshold=floor, unordered=True)
            found = np.concatenate([found, [kept, np.full_like(kept, label)]], axis=1)
            found = found[:, best_first(scores[image, found[0], found[1]])[:max_output]]
            if found.shape[1] == max_output:  # a later class must beat the worst of these to get in
                floor = float(scores[image, found[0, -1], found[1, -1]])
        counts[image] = size = found.shape[1]
        out_boxes[image, :size] = boxes[image, found[0], found[1]]
        out_scores[image, :size] = scores[image, found[0], found[1]]
        out_classes[image, :size] = found[1]
    return out_boxes.clip(0, 1) if clip else out_boxes, out_scores, out_classes, counts
