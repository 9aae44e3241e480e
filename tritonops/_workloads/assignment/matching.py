"""Matching anchors to objects beside an IoU matrix, at Faster R-CNN's sizes."""

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import clustered_boxes
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def match_by_matrix(truth: Tensor, anchors: Tensor, high: float, low: float, low_quality: bool) -> Tensor:
    return torchvision.models.detection._utils.Matcher(high, low, low_quality)(torchvision.ops.box_iou(truth, anchors))


def _match() -> Race:
    args = clustered_boxes(100, 1), clustered_boxes(268_569), 0.7, 0.3, True
    return Race(tritonops.match_boxes, match_by_matrix, args)


def assign_by_matrix(truth: Tensor, anchors: Tensor, high: float, low: float, least: float) -> tuple[Tensor, Tensor]:
    """As MMDetection divides the work: the IoU matrix, and a loop over the objects."""
    overlaps = torchvision.ops.box_iou(truth, anchors)
    best, owner = overlaps.max(0)
    assigned = torch.where(best >= high, owner + 1, torch.where(best < low, 0, -1))
    for index, (row, peak) in enumerate(zip(overlaps, overlaps.amax(1), strict=True)):
        if peak >= least:
            assigned[row == peak] = index + 1
    return assigned, best


def _max_iou() -> Race:
    args = clustered_boxes(7, 1, per_object=1), clustered_boxes(268_569), 0.7, 0.3, 0.3
    return Race(tritonops.max_iou_assign, assign_by_matrix, args)


WORKLOADS = (
    Workload("match_boxes", "Faster R-CNN R50-FPN", "100 x 268,569", _match, compiled=True),
    Workload("max_iou_assign", "Faster R-CNN R50-FPN", "7 x 268,569", _max_iou, peer="torch loop"),
)
