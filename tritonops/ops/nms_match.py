"""The groups of greedy NMS. The public function is `tritonops.compat.mmcv.nms_match`."""

import torch
from torch import Tensor

from tritonops._core.wrapper import operator


@operator("nms.nms_match")
def nms_groups(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Each box's group, and the boxes' indices by group and then by falling score.

    A box's group is the place among the kept ones of itself, or of the first with an IoU of at least the threshold.
    """
    groups = boxes.new_empty(boxes.shape[0], dtype=torch.int64)
    return groups, torch.empty_like(groups)
