"""The groups of greedy NMS. The public function is `tritonops.compat.mmcv.nms_match`."""

import torch
from torch import Tensor

from tritonops._core.wrapper import operator


@operator("nms.nms_match")
def nms_groups(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """For each box, the place among the kept ones of itself, or of the first with an IoU of at least the threshold."""
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)
