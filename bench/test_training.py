"""Losses, matching and masks beside torchvision, at the sizes of RetinaNet and Mask R-CNN on 800 x 1344 images."""

import functools
from typing import Any

import torch
from torch import Tensor

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import both_passes, sweep, workload
from tritonops._cases.inputs import IMAGE_SIZE, clustered_boxes, generator

BOX_LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")


def race_focal_loss(race: Race, anchors: int, **options: Any) -> None:
    rng = generator()
    logits, targets = torch.randn(anchors, 80, generator=rng) - 4, torch.rand(anchors, 80, generator=rng) < 1e-3
    ours, peer = (functools.partial(ops.sigmoid_focal_loss, reduction="sum") for ops in (tritonops, torchvision.ops))
    race(ours, peer, logits, targets.float(), **options)


@workload("sigmoid_focal_loss", model="RetinaNet R50-FPN", size="201,600 anchors x 80 classes")
@both_passes(0)
def test_focal_loss(race: Race, wrt: tuple[int, ...]) -> None:
    race_focal_loss(race, 201_600, wrt=wrt, compiled=True)


@sweep("sigmoid_focal_loss", "anchors of 80 classes", [100, 1000, 10_000], large=[100_000, 400_000])
def test_focal_loss_sweep(race: Race, size: int) -> None:
    race_focal_loss(race, size, compiled=True)


@workload(*BOX_LOSSES, model="FCOS R50-FPN", size="2,000 foreground boxes")
@both_passes(0)
def test_box_loss(race: Race, op: str, wrt: tuple[int, ...]) -> None:
    ours, peer, truth = getattr(tritonops, op), getattr(torchvision.ops, op), clustered_boxes(2000)
    race(ours, peer, truth + torch.rand(2000, 4, generator=generator()), truth, "sum", wrt=wrt, compiled=True)


def match_by_matrix(truth: Tensor, anchors: Tensor, high: float, low: float, low_quality: bool) -> Tensor:
    return torchvision.models.detection._utils.Matcher(high, low, low_quality)(torchvision.ops.box_iou(truth, anchors))


@workload("match_boxes", model="Faster R-CNN R50-FPN", size="100 x 268,569")
def test_match_boxes(race: Race) -> None:
    arguments = clustered_boxes(100, 1), clustered_boxes(268_569), 0.7, 0.3, True
    race(tritonops.match_boxes, match_by_matrix, *arguments, compiled=True)


def masks_and_boxes() -> tuple[Tensor, Tensor]:
    return torch.rand(100, 1, 28, 28, generator=generator()), clustered_boxes(100, per_object=1)


@workload("paste_masks", model="Mask R-CNN R50-FPN", size="100 masks on 800 x 1,344")
@both_passes(0)
def test_paste_masks(race: Race, wrt: tuple[int, ...]) -> None:
    peer = torchvision.models.detection.roi_heads.paste_masks_in_image
    race(tritonops.paste_masks, peer, *masks_and_boxes(), IMAGE_SIZE, wrt=wrt)


@workload("masks_to_boxes", model="Mask R-CNN R50-FPN", size="100 masks of 800 x 1,344")
def test_masks_to_boxes(race: Race) -> None:
    masks = tritonops.paste_masks(*masks_and_boxes(), IMAGE_SIZE, threshold=0.5)[:, 0]
    race(tritonops.masks_to_boxes, torchvision.ops.masks_to_boxes, masks)
