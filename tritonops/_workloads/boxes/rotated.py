"""Rotated boxes, at the sizes of MMRotate's detectors on a 1024 x 1024 DOTA tile."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes
from tritonops._cases.inputs import generator
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv

TILE = (1024, 1024)


def their_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    iou = torchvision.ops.box_iou
    if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
        raise ImportError("this needs a torchvision with rotated boxes")
    return iou(boxes1, boxes2, fmt="cxcywhr")


def nearly_all_close(ours: Tensor, theirs: Tensor) -> None:
    """The peer is wrong for the odd pair whose edges nearly coincide."""
    assert ((ours - theirs).abs() > 1e-4).sum() <= 1e-4 * (ours > 0).sum() + 1, "too many pairs differ"


def _iou(rows: int, columns: int) -> Race:
    boxes = in_degrees(rotated_boxes(rows + columns, size=TILE)).split([rows, columns])
    return Race(partial(tritonops.box_iou, fmt="cxcywhr"), their_iou, boxes, agree=nearly_all_close)


def _mmcv_iou() -> Race:
    boxes = rotated_boxes(2100, size=TILE).split([100, 2000])
    return Race(
        mmcv.box_iou_rotated, lambda a, b: their_iou(in_degrees(a), in_degrees(b)), boxes, agree=nearly_all_close
    )


def _iou_of_partners() -> Race:
    targets = rotated_boxes(4000, size=TILE)[None]
    predicted = targets + torch.randn(targets.shape, generator=generator()) * torch.tensor([1, 1, 1, 1, 0.1])
    return Race(mmcv.diff_iou_rotated_2d, None, (predicted, targets))


WORKLOADS = (
    Workload("box_iou", "Oriented R-CNN", "rotated, 1,000 x 1,000", partial(_iou, 1000, 1000)),
    Workload("box_iou", "Rotated RetinaNet", "rotated, 100 x 196,416", partial(_iou, 100, 196_416), slow=True),
    Workload(
        "box_iou_rotated",
        "Oriented R-CNN",
        "100 objects x 2,000 proposals",
        _mmcv_iou,
        wrt=(0, 1),
        peer_backward=False,
    ),
    Workload("diff_iou_rotated_2d", "Rotated FCOS", "4,000 positives", _iou_of_partners, peer=None, wrt=(0,)),
)
