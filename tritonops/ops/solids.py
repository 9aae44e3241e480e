"""Upright boxes in space, (x, y, z, dx, dy, dz, yaw). The public functions are in `tritonops.compat.mmcv`."""

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix


@operator("boxes.solids")
def solid_overlap(boxes1: Tensor, boxes2: Tensor, footprints: bool) -> Tensor:
    """[N, 7] and [M, 7] to [N, M]: the IoU of volumes, or the area that the `footprints` share."""
    return empty_matrix(boxes1, boxes2)


@operator("boxes.solids")
def paired_solid_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """[B, N, 7] twice to [B, N]."""
    return boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.solids")
def _paired_solid_iou_backward(grad: Tensor, boxes: Tensor, others: Tensor) -> Tensor:
    return grad.new_empty(boxes.shape)


@operator("boxes.solids")
def points_in_solids(points: Tensor, boxes: Tensor, first_only: bool) -> Tensor:
    """[B, M, 3] and [B, T, 7], whose z is their bottom, to flags [B, M, T], or each point's first box [B, M]."""
    return points.new_empty(*points.shape[:2], *([] if first_only else [boxes.shape[1]]), dtype=torch.int32)


differentiate_each_set(paired_solid_iou, _paired_solid_iou_backward, lambda grad: (grad,))
