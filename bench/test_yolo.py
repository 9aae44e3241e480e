"""ProbIoU, the dense box loss and rotated NMS beside Ultralytics' own, at YOLO's sizes."""

import functools
import os
from typing import Any

import pytest
import torch
from torch import Tensor

import tritonops
from bench.peers import optional
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.inputs import distinct_scores
from tritonops._cases.losses.dense_box import dense_head
from tritonops._cases.nms.yolo import oriented_head
from tritonops._core.tensors import tensors_in
from tritonops.compat.ultralytics import non_max_suppression


def ultralytics(module: str) -> Any:
    """Imported on demand, because it changes settings of the whole process."""
    os.environ["YOLO_OFFLINE"] = "1"  # or its import looks up public hosts
    return optional(f"ultralytics.utils.{module}")


def close_in_float32(ours: Any, theirs: Any) -> None:
    """The peer's root magnifies its rounding where boxes nearly coincide."""
    for mine, other in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        assert (mine - other).norm() <= 1e-3 * other.norm()


@workload("probiou", model="YOLOv8 OBB", size="100 objects x 21,504 anchors")
@both_passes(0)
def test_probiou(race: Race, wrt: tuple[int, ...]) -> None:
    boxes, peer = rotated_boxes(21_604, size=(1024, 1024)).split([100, 21_504]), ultralytics("metrics").batch_probiou
    race(tritonops.probiou, peer, *boxes, wrt=wrt, agree=close_in_float32, peer_name="Ultralytics")


@workload("dense_box_loss", model="{model}", size="16 x 8,400 anchors, 2% with a weight")
@pytest.mark.parametrize(("model", "rotated"), [("YOLOv8", False), ("YOLOv8 OBB", True)])
@both_passes(0, 1)
def test_dense_box_loss(race: Race, model: str, rotated: bool, wrt: tuple[int, ...]) -> None:
    criterion = getattr(ultralytics("loss"), "RotatedBboxLoss" if rotated else "BboxLoss")

    def ours(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*tritonops.dense_box_loss(boxes, targets, weights, logits, points, min_variance=0.01))

    def theirs(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*criterion(16)(logits, boxes, points, targets, weights[..., None], 1, weights > 0, None, None))

    boxes, targets, weights, logits, points = dense_head(16, 8400, rotated=rotated, share=0.02).values()
    race(
        ours, theirs, boxes, logits, targets, weights, points, wrt=wrt, agree=close_in_float32, peer_name="Ultralytics"
    )


@workload("compat.ultralytics.non_max_suppression", model="YOLOv8 OBB", size="4 x 20 x 21,504, rotated")
def test_rotated_detections(race: Race) -> None:
    prediction = oriented_head(4, 21_504, 15)["prediction"]
    prediction[:, 4:19, 1000:] = 0
    prediction[:, 4:19, :1000] = distinct_scores(15_000).view(15, 1000)  # the peer orders ties arbitrarily
    ours, theirs = (
        functools.partial(function, iou_thres=0.7, nc=15, rotated=True, max_time_img=60)
        for function in (non_max_suppression, ultralytics("nms").non_max_suppression)
    )
    race(ours, theirs, prediction, peer_name="Ultralytics")
