"""Box operators beside torchvision. 100 x 268,569 is Faster R-CNN matching ground truth to its anchors."""

from typing import Any

import pytest
from torch import Tensor

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import both_passes, sweep, workload
from tritonops._cases.inputs import clustered_boxes, spoiled

IOUS = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")


def two_box_sets(*counts: int) -> list[Tensor]:
    """On two interleaved grids, so no two boxes just touch, where the peer's gradient varies with torch."""
    sets = [clustered_boxes(count, seed) for seed, count in enumerate(counts)]
    return [(boxes * 64).round() / 64 + shift for boxes, shift in zip(sets, (0, 1 / 128), strict=True)]


def race_iou(race: Race, op: str, rows: int, columns: int, **options: Any) -> None:
    race(getattr(tritonops, op), getattr(torchvision.ops, op), *two_box_sets(rows, columns), **options)


@workload("box_iou", model="Faster R-CNN R50-FPN", size="100 x 268,569")
@pytest.mark.parametrize("wrt", [(), pytest.param((0, 1), marks=pytest.mark.slow_on_cpu)], ids=["forward", "backward"])
def test_iou_with_anchors(race: Race, wrt: tuple[int, ...]) -> None:
    race_iou(race, "box_iou", 100, 268_569, wrt=wrt, compiled=True)


@workload("box_iou", "generalized_box_iou", model="DINO R50", size="2 x 900 queries x 100 objects")
@both_passes(0, 1)
def test_iou_with_queries(race: Race, op: str, wrt: tuple[int, ...]) -> None:
    race_iou(race, op, 1800, 100, wrt=wrt, compiled=True)


@workload("distance_box_iou", "complete_box_iou", model="YOLOv8", size="100 objects x 8,400 anchors")
@both_passes(0, 1)
def test_iou_with_predictions(race: Race, op: str, wrt: tuple[int, ...]) -> None:
    race_iou(race, op, 100, 8400, wrt=wrt, compiled=True)


@workload(*IOUS, model=None, size="5,000 x 5,000")
@pytest.mark.parametrize("wrt", [(), pytest.param((0, 1), marks=pytest.mark.slow_on_cpu)], ids=["forward", "backward"])
def test_iou_bound(race: Race, op: str, wrt: tuple[int, ...]) -> None:
    race_iou(race, op, 5000, 5000, wrt=wrt, cpu_bound=None if wrt else 2)


@sweep("box_iou", "boxes on each side", [30, 100, 300, 1000, 3000])
def test_iou_sweep(race: Race, size: int) -> None:
    race_iou(race, "box_iou", size, size, compiled=True)


def degenerate_in_torch(boxes: Tensor) -> Tensor:
    return ~boxes.isfinite().all(1) | (boxes[:, 2:] <= boxes[:, :2]).any(1)


@workload("degenerate_boxes", model="Faster R-CNN R50-FPN", size="268,569 decoded anchors")
def test_degenerate_boxes(race: Race) -> None:
    boxes = spoiled(clustered_boxes(268_569), 0.01)
    race(tritonops.degenerate_boxes, degenerate_in_torch, boxes, peer_name="torch", compiled=True)


def check_each_image(targets: list[Tensor]) -> None:
    """The test that torchvision's detectors apply to their targets; it has no function of its own there."""
    if any((boxes[:, 2:] <= boxes[:, :2]).any() for boxes in targets):
        raise ValueError("a box has no positive width or height")


@workload("check_boxes", model="Faster R-CNN R50-FPN", size="16 images of 100 boxes")
def test_check_boxes(race: Race) -> None:
    targets = [clustered_boxes(100, seed).to(race.device) for seed in range(16)]
    race(tritonops.check_boxes, check_each_image, targets)
    # Both return nothing for good boxes, so agreeing also means refusing the same bad one.
    targets[-1][-1, 2] = targets[-1][-1, 0]
    for check in tritonops.check_boxes, check_each_image:
        with pytest.raises(ValueError, match="box"):
            check(targets)
