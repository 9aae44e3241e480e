"""TensorFlow's multi-class NMS."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float, checked_int, detached
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops.nms import MAX_BOXES, check_candidate_count


class CombinedNonMaxSuppression(NamedTuple):
    nmsed_boxes: Tensor
    nmsed_scores: Tensor
    nmsed_classes: Tensor
    valid_detections: Tensor


def combined_non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size_per_class: int,
    max_total_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
    name: str | None = None,
) -> CombinedNonMaxSuppression:
    """`tf.image.combined_non_max_suppression`: NMS in each class, then each image's best survivors. No host sync.

    Equal scores go to the lowest class, and within it to the lowest box index.

    Args:
        boxes: `[B, N, q, 4]` as two opposite corners `(y, x, y, x)`. `q` is 1 if the classes share boxes, else `C`.
        scores: `[B, N, C]`.
        max_output_size_per_class: the most boxes to keep in a class.
        max_total_size: the most boxes to keep in an image, and the output length `T`.
        iou_threshold: in [0, 1]. A box is suppressed above it.
        score_threshold: only scores above it take part.
        pad_per_class: shorten `T` to at most `max_output_size_per_class * C`.
        clip_boxes: clamp the returned corners to [0, 1], after NMS.
        name: TensorFlow's name for the node; not used.

    Returns:
        `nmsed_boxes` `[B, T, 4]` as they were given, `nmsed_scores` `[B, T]` and float32 `nmsed_classes` `[B, T]`, by
        falling score and padded with zeros, and int32 `valid_detections` `[B]`. None has a gradient.
    """
    check_tensor("boxes", boxes, "B", "N", "q", 4)
    check_tensor("scores", scores, *boxes.shape[:2], "C", dtypes=FLOATS)
    classes = scores.shape[2]
    if boxes.shape[2] != 1 and boxes.shape[2] != classes:
        raise ValueError(f"boxes must have 1 or {classes} boxes for each row of scores, got {list(boxes.shape)}")
    check_candidate_count("scores", scores.shape[1] * classes)
    per_class = min(checked_int("max_output_size_per_class", max_output_size_per_class, 1), MAX_BOXES)
    total = checked_int("max_total_size", max_total_size, 1, MAX_BOXES)
    outputs = _combined_nms(
        detached(boxes),
        detached(scores),
        per_class,
        min(total, per_class * classes) if checked_flag("pad_per_class", pad_per_class) else total,
        checked_float("iou_threshold", iou_threshold, 0, 1),
        checked_float("score_threshold", score_threshold),
        checked_flag("clip_boxes", clip_boxes),
    )
    return CombinedNonMaxSuppression(*outputs)


@operator("nms.combined_nms", "B N _ 4, B N _", kind="nms")
def _combined_nms(
    boxes: Tensor,
    scores: Tensor,
    max_per_class: int,
    max_output: int,
    iou_threshold: float,
    score_threshold: float,
    clip: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    images = boxes.shape[0]
    return (
        boxes.new_empty(images, max_output, 4, dtype=compute_dtype(boxes)),
        boxes.new_empty(images, max_output, dtype=compute_dtype(scores)),
        boxes.new_empty(images, max_output, dtype=torch.float32),
        boxes.new_empty(images, dtype=torch.int32),
    )
