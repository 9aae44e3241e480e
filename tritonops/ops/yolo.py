"""YOLO's final detections. The public function is `tritonops.compat.ultralytics.non_max_suppression`."""

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator


@operator("nms.yolo")
def yolo_detections(
    prediction: Tensor,
    allowed: Tensor | None,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    max_output: int,
    rotated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Padded rows, their anchors, and counts. `allowed` is a mask of classes. Without anchors, `max_output` is 0.

    If `rotated`, the last channel is an angle, and rows keep their (cx, cy, w, h).
    """
    images, channels, _ = prediction.shape
    return (
        prediction.new_empty(images, max_output, 2 + channels - classes, dtype=compute_dtype(prediction)),
        prediction.new_empty(images, max_output, dtype=torch.int64),
        prediction.new_empty(images, dtype=torch.int64),
    )
