"""ProbIoU, the dense box loss and rotated NMS beside Ultralytics' own, at YOLO's sizes."""

import functools
from typing import Any

import pytest
import torch
from torch import Tensor

import tritonops
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops._cases.boxes.rotated_inputs import rotated_boxes
from tritonops._cases.losses.dense_box import dense_head
from tritonops._cases.nms.yolo import oriented_head
from tritonops.compat.ultralytics import non_max_suppression


def ultralytics(module: str) -> Any:
    return pytest.importorskip(f"ultralytics.utils.{module}")


def close_in_float32(ours: Tensor, theirs: Tensor) -> None:
    """The peer's root magnifies its rounding where boxes nearly coincide."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@workload("probiou", model="YOLOv8 OBB", size="100 objects x 21,504 anchors")
def test_probiou(race: Race) -> None:
    boxes = rotated_boxes(21_604, size=(1024, 1024)).split([100, 21_504])
    race(
        tritonops.probiou, ultralytics("metrics").batch_probiou, *boxes, agree=close_in_float32, peer_name="Ultralytics"
    )


@workload("dense_box_loss", model="{model}", size="16 x 8,400 anchors, 2% with a weight")
@pytest.mark.parametrize(("model", "rotated"), [("YOLOv8", False), ("YOLOv8 OBB", True)])
def test_dense_box_loss(race: Race, model: str, rotated: bool) -> None:
    criterion = getattr(ultralytics("loss"), "RotatedBboxLoss" if rotated else "BboxLoss")(16)

    def ours(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*tritonops.dense_box_loss(boxes, targets, weights, logits, points, min_variance=0.01))

    def theirs(boxes: Tensor, logits: Tensor, targets: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        return torch.add(*criterion(logits, boxes, points, targets, weights[..., None], 1, weights > 0, None, None))

    boxes, targets, weights, logits, points = dense_head(16, 8400, rotated=rotated, share=0.02).values()
    leaves = boxes.requires_grad_(), logits.requires_grad_()
    race(ours, theirs, *leaves, targets, weights, points, peer_name="Ultralytics")


@workload("compat.ultralytics.non_max_suppression", model="YOLOv8 OBB", size="4 x 20 x 21,504, rotated")
def test_rotated_detections(race: Race) -> None:
    prediction = oriented_head(4, 21_504, 15)["prediction"]
    prediction[:, 4:19, 1000:] = 0
    ours, theirs = (
        functools.partial(function, iou_thres=0.7, nc=15, rotated=True, max_time_img=60)
        for function in (non_max_suppression, ultralytics("nms").non_max_suppression)
    )
    race(ours, theirs, prediction, peer_name="Ultralytics")
