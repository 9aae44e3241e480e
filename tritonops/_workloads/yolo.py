"""ProbIoU, the dense box loss and rotated NMS beside Ultralytics' own, at YOLO's sizes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.inputs import distinct_scores
from tritonops._cases.losses.dense_box import dense_head
from tritonops._cases.nms.yolo import oriented_head
from tritonops._core.tensors import tensors_in
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload
from tritonops.compat.ultralytics import non_max_suppression


def close_in_float32(ours: Any, theirs: Any) -> None:
    """The peer's root magnifies its rounding where boxes nearly coincide."""
    for mine, other in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        assert (mine - other).norm() <= 1e-3 * other.norm(), "the results differ by more than 0.1%"


def _probiou() -> Race:
    boxes = rotated_boxes(21_604, size=(1024, 1024)).split([100, 21_504])
    return Race(tritonops.probiou, Library("ultralytics.utils.metrics").batch_probiou, boxes, agree=close_in_float32)


def _box_loss(rotated: bool) -> Race:
    criterion = getattr(Library("ultralytics.utils.loss"), "RotatedBboxLoss" if rotated else "BboxLoss")

    def ours(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*tritonops.dense_box_loss(boxes, targets, weights, logits, points, min_variance=0.01))

    def theirs(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*criterion(16)(logits, boxes, points, targets, weights[..., None], 1, weights > 0, None, None))

    boxes, targets, weights, logits, points = dense_head(16, 8400, rotated=rotated, share=0.02).values()
    return Race(ours, theirs, (boxes, logits, targets, weights, points), agree=close_in_float32)


def _rotated_detections() -> Race:
    prediction = oriented_head(4, 21_504, 15)["prediction"]
    prediction[:, 4:19, 1000:] = 0
    prediction[:, 4:19, :1000] = distinct_scores(15_000).view(15, 1000)  # the peer orders ties arbitrarily
    ours, theirs = (
        partial(function, iou_thres=0.7, nc=15, rotated=True, max_time_img=60)
        for function in (non_max_suppression, Library("ultralytics.utils.nms").non_max_suppression)
    )
    return Race(ours, theirs, (prediction,))


_Yolo = partial(Workload, peer="Ultralytics")
WORKLOADS = (
    _Yolo("probiou", "YOLOv8 OBB", "100 objects x 21,504 anchors", _probiou, wrt=(0,)),
    _Yolo("dense_box_loss", "YOLOv8", "16 x 8,400 anchors, 2% with a weight", partial(_box_loss, False), wrt=(0, 1)),
    _Yolo("dense_box_loss", "YOLOv8 OBB", "16 x 8,400 anchors, 2% with a weight", partial(_box_loss, True), wrt=(0, 1)),
    _Yolo("compat.ultralytics.non_max_suppression", "YOLOv8 OBB", "4 x 20 x 21,504, rotated", _rotated_detections),
)
