"""NMS beside torchvision. 4,819 and 8,819 are Faster R-CNN's proposal counts in inference and in training."""

import pytest
import torch
from torch import Tensor

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import sweep, workload
from tritonops._cases import inputs


def detections(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    # On quarter pixels, torchvision's class offsets and fused multiply-adds round nothing, so results must be equal.
    return (inputs.clustered_boxes(count, seed) * 4).round() / 4, inputs.distinct_scores(count, seed)


@workload("nms", model="Faster R-CNN R50-FPN", size="{count:,} proposals")
@pytest.mark.parametrize("count", [4819, 8819])
def test_nms(race: Race, count: int) -> None:
    race(tritonops.nms, torchvision.ops.nms, *detections(count), 0.7)


@workload("nms", model=None, size="5,000 boxes")
def test_nms_bound(race: Race) -> None:
    race(tritonops.nms, torchvision.ops.nms, *detections(5000), 0.5, cpu_bound=2)


@workload("nms", model=None, size="worst case: a chain of 4,096")
def test_nms_chain(race: Race) -> None:
    race(tritonops.nms, torchvision.ops.nms, *inputs.chain(4096), 0.5)


@sweep("nms", "boxes", [100, 300, 1000, 3000, 10_000], large=[30_000, 100_000])
def test_nms_sweep(race: Race, size: int) -> None:
    race(tritonops.nms, torchvision.ops.nms, *detections(size), 0.5)


@workload("batched_nms", model="RetinaNet R50-FPN", size="5,000 boxes in 80 classes")
def test_batched_nms(race: Race) -> None:
    race(tritonops.batched_nms, torchvision.ops.batched_nms, *detections(5000), inputs.labels(5000, 80, 1), 0.5)


@sweep("batched_nms", "boxes in 80 classes", [300, 1000, 5000, 20_000], large=[90_000])
def test_batched_nms_sweep(race: Race, size: int) -> None:
    race(tritonops.batched_nms, torchvision.ops.batched_nms, *detections(size), inputs.labels(size, 80, 1), 0.5)


def nms_of_each_image(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int) -> list[Tensor]:
    return [torchvision.ops.nms(*image, iou_threshold)[:max_output] for image in zip(boxes, scores, strict=True)]


def same_without_padding(padded: tuple[Tensor, Tensor], lists: list[Tensor]) -> None:
    unpadded = [row[:count].tolist() for row, count in zip(*padded, strict=True)]
    assert unpadded == [kept.tolist() for kept in lists]


@workload("nms_padded", model="Faster R-CNN R50-FPN", size="16 x 4,819 proposals to 300")
def test_nms_padded(race: Race) -> None:
    boxes, scores = map(torch.stack, zip(*(detections(4819, seed) for seed in range(16)), strict=True))
    race(tritonops.nms_padded, nms_of_each_image, boxes, scores, 0.7, 300, agree=same_without_padding)
