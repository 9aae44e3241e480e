"""Rotated boxes beside torchvision, at the sizes of MMRotate's detectors on a 1024 x 1024 DOTA tile."""

import functools

import pytest
import torch
import torchvision
from torch import Tensor

import tritonops
from bench.race import Race
from tritonops.compat import mmcv
from tritonops.testing.cases._rotated import in_degrees, rotated_boxes
from tritonops.testing.inputs import distinct_scores

TILE = (1024, 1024)
pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="this torchvision has no rotated IoU"
)
their_iou = functools.partial(torchvision.ops.box_iou, fmt="cxcywhr")


def nearly_all_close(ours: Tensor, theirs: Tensor) -> None:
    """The peer is wrong for the odd pair whose edges nearly coincide."""
    assert ((ours - theirs).abs() > 1e-4).sum() <= 1e-4 * (ours > 0).sum() + 1


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        pytest.param(1000, 1000, id="1000x1000"),
        pytest.param(100, 2000, id="oriented_rcnn_100x2000"),
        pytest.param(100, 196_416, id="rotated_retinanet_100x196416", marks=pytest.mark.slow_on_cpu),
    ],
)
def test_rotated_iou(race: Race, rows: int, columns: int) -> None:
    boxes = in_degrees(rotated_boxes(rows + columns, size=TILE)).split([rows, columns])
    race(functools.partial(tritonops.box_iou, fmt="cxcywhr"), their_iou, *boxes, agree=nearly_all_close)


def kept_by_us(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return mmcv.nms_rotated(boxes, scores, iou_threshold)[1]


def kept_by_their_matrix(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision has no rotated NMS, so this is its IoU matrix on the device and a scan on the host."""
    order = scores.argsort(descending=True)
    ordered = in_degrees(boxes[order])
    spared = (their_iou(ordered, ordered) <= iou_threshold).numpy(force=True)
    alive = torch.ones(len(order), dtype=torch.bool)
    flags = alive.numpy()
    for rank, row in enumerate(spared):
        if flags[rank]:
            flags[rank + 1 :] &= row[rank + 1 :]
    return order[alive.to(order.device)]


def test_nms_rotated_oriented_rcnn_2000(race: Race) -> None:
    race(kept_by_us, kept_by_their_matrix, rotated_boxes(2000, size=TILE), distinct_scores(2000), 0.1)
