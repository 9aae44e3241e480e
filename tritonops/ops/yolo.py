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
    conf_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    limit: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Padded rows, the anchor of each, and counts. `allowed` is a mask of classes. Without anchors, `limit` is 0."""
    images, channels, _ = prediction.shape
    return (
        prediction.new_empty(images, limit, 2 + channels - classes, dtype=compute_dtype(prediction)),
        prediction.new_empty(images, limit, dtype=torch.int64),
        prediction.new_empty(images, dtype=torch.int64),
    )
