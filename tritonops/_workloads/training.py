"""Losses, matching and masks beside torchvision, at the sizes of RetinaNet and Mask R-CNN on 800 x 1344 images."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import IMAGE_SIZE, clustered_boxes, generator
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload, sweep

BOX_LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")


def match_by_matrix(truth: Tensor, anchors: Tensor, high: float, low: float, low_quality: bool) -> Tensor:
    return torchvision.models.detection._utils.Matcher(high, low, low_quality)(torchvision.ops.box_iou(truth, anchors))


def masks_and_boxes() -> tuple[Tensor, Tensor]:
    return torch.rand(100, 1, 28, 28, generator=generator()), clustered_boxes(100, per_object=1)


def _focal_loss(anchors: int, dtype: torch.dtype = torch.float32) -> Race:
    rng = generator()
    logits, targets = torch.randn(anchors, 80, generator=rng) - 4, torch.rand(anchors, 80, generator=rng) < 1e-3
    ours, peer = (partial(ops.sigmoid_focal_loss, reduction="sum") for ops in (tritonops, torchvision.ops))
    return Race(ours, peer, (logits.to(dtype), targets.to(dtype)), judge_in_float64=dtype != torch.float32)


def _box_loss(op: str) -> Race:
    truth = clustered_boxes(2000)
    args = truth + torch.rand(2000, 4, generator=generator()), truth, "sum"
    return Race(getattr(tritonops, op), getattr(torchvision.ops, op), args)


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


def _paste() -> Race:
    peer = torchvision.models.detection.roi_heads.paste_masks_in_image
    return Race(tritonops.paste_masks, peer, (*masks_and_boxes(), IMAGE_SIZE))


def _bound_masks() -> Race:
    masks = tritonops.paste_masks(*masks_and_boxes(), IMAGE_SIZE, threshold=0.5)[:, 0]
    return Race(tritonops.masks_to_boxes, torchvision.ops.masks_to_boxes, (masks,))


_Loss = partial(Workload, wrt=(0,), compiled=True)
WORKLOADS = (
    _Loss("sigmoid_focal_loss", "RetinaNet R50-FPN", "201,600 anchors x 80 classes", partial(_focal_loss, 201_600)),
    _Loss(
        "sigmoid_focal_loss",
        "FCOS R50-FPN",
        "22,400 locations x 80 classes, bfloat16",
        partial(_focal_loss, 22_400, torch.bfloat16),
    ),
    *sweep(
        "sigmoid_focal_loss",
        "anchors of 80 classes",
        _focal_loss,
        [100, 1000, 10_000],
        [100_000, 400_000],
        compiled=True,
    ),
    *(_Loss(op, "FCOS R50-FPN", "2,000 foreground boxes", partial(_box_loss, op)) for op in BOX_LOSSES),
    Workload("match_boxes", "Faster R-CNN R50-FPN", "100 x 268,569", _match, compiled=True),
    Workload("max_iou_assign", "Faster R-CNN R50-FPN", "7 x 268,569", _max_iou, peer="torch loop"),
    Workload("paste_masks", "Mask R-CNN R50-FPN", "100 masks on 800 x 1,344", _paste, wrt=(0,)),
    Workload("masks_to_boxes", "Mask R-CNN R50-FPN", "100 masks of 800 x 1,344", _bound_masks),
)
