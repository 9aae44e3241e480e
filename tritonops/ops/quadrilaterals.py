"""Quadrilaterals (x1, y1, ..., x4, y4). The public functions are in `tritonops.compat.mmcv`."""

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator


@operator("boxes.quadrilaterals")
def quadrilateral_iou(boxes1: Tensor, boxes2: Tensor, over_first: bool, aligned: bool) -> Tensor:
    shape = (boxes2.shape[0],) if aligned else (boxes1.shape[0], boxes2.shape[0])
    return boxes1.new_empty(shape, dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.quadrilaterals")
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    return points.new_empty(points.shape[0], polygons.shape[0], dtype=torch.float32)
