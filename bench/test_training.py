"""Losses, matching and masks beside torchvision, at the sizes of RetinaNet and Mask R-CNN on 800 x 1344 images."""

import functools

import pytest
import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import paste_masks_in_image

import tritonops
from bench.race import Race
from tritonops.testing.inputs import IMAGE_SIZE, clustered_boxes, generator

directions = pytest.mark.parametrize("wrt", [(), (0,)], ids=["forward", "backward"])


@directions
def test_focal_loss_100800x80(race: Race, wrt: tuple[int, ...]) -> None:
    rng = generator()
    logits, targets = torch.randn(100800, 80, generator=rng) - 4, torch.rand(100800, 80, generator=rng) < 1e-3
    ours, peer = (functools.partial(ops.sigmoid_focal_loss, reduction="sum") for ops in (tritonops, torchvision.ops))
    race(ours, peer, logits, targets.float(), wrt=wrt)


@directions
@pytest.mark.parametrize("measure", ["generalized", "distance", "complete"])
def test_box_loss_2000(race: Race, measure: str, wrt: tuple[int, ...]) -> None:
    ours, peer = (getattr(ops, f"{measure}_box_iou_loss") for ops in (tritonops, torchvision.ops))
    truth = clustered_boxes(2000)
    race(ours, peer, truth + torch.rand(2000, 4, generator=generator()), truth, "sum", wrt=wrt)


def match_by_matrix(truth: Tensor, anchors: Tensor, high: float, low: float, low_quality: bool) -> Tensor:
    return Matcher(high, low, low_quality)(torchvision.ops.box_iou(truth, anchors))


def test_match_boxes_100x268569(race: Race) -> None:
    race(tritonops.match_boxes, match_by_matrix, clustered_boxes(100, 1), clustered_boxes(268_569), 0.7, 0.3, True)


def masks_and_boxes() -> tuple[Tensor, Tensor]:
    return torch.rand(100, 1, 28, 28, generator=generator()), clustered_boxes(100, per_object=1)


def test_paste_100_masks(race: Race) -> None:
    race(tritonops.paste_masks, paste_masks_in_image, *masks_and_boxes(), IMAGE_SIZE)


def test_masks_to_boxes_100(race: Race) -> None:
    masks = tritonops.paste_masks(*masks_and_boxes(), IMAGE_SIZE, threshold=0.5)[:, 0]
    race(tritonops.masks_to_boxes, torchvision.ops.masks_to_boxes, masks)
