"""YOLO's box loss beside Ultralytics' own."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.losses.dense_box import dense_head
from tritonops._workloads.boxes.probiou import close_in_float32
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload


def _box_loss(rotated: bool) -> Race:
    criterion = getattr(Library("ultralytics.utils.loss"), "RotatedBboxLoss" if rotated else "BboxLoss")

    def ours(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*tritonops.dense_box_loss(boxes, targets, weights, logits, points, min_variance=0.01))

    def theirs(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*criterion(16)(logits, boxes, points, targets, weights[..., None], 1, weights > 0, None, None))

    boxes, targets, weights, logits, points = dense_head(16, 8400, rotated=rotated, share=0.02).values()
    return Race(ours, theirs, (boxes, logits, targets, weights, points), agree=close_in_float32)


WORKLOADS = (
    Workload(
        "dense_box_loss",
        "YOLOv8",
        "16 x 8,400 anchors, 2% with a weight",
        partial(_box_loss, False),
        wrt=(0, 1),
        peer="Ultralytics",
    ),
    Workload(
        "dense_box_loss",
        "YOLOv8 OBB",
        "16 x 8,400 anchors, 2% with a weight",
        partial(_box_loss, True),
        wrt=(0, 1),
        peer="Ultralytics",
    ),
)
