"""NMS beside torchvision. 4,819 and 8,819 are Faster R-CNN's proposal counts in inference and in training."""

import pytest
import torch
import torchvision
from torch import Tensor

import tritonops
from bench.race import Race
from tritonops.testing import inputs


def detections(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    # On quarter pixels, torchvision's class offsets and fused multiply-adds round nothing, so results must be equal.
    return (inputs.clustered_boxes(count, seed) * 4).round() / 4, inputs.distinct_scores(count, seed)


@pytest.mark.parametrize(
    ("count", "iou_threshold", "cpu_bound"),
    [
        pytest.param(1000, 0.5, None, id="1000"),
        pytest.param(4819, 0.7, None, id="4819"),
        pytest.param(5000, 0.5, 2, id="5000"),
        pytest.param(8819, 0.7, None, id="8819"),
    ],
)
def test_nms(race: Race, count: int, iou_threshold: float, cpu_bound: float | None) -> None:
    race(tritonops.nms, torchvision.ops.nms, *detections(count), iou_threshold, cpu_bound=cpu_bound)


def test_nms_chain_4096(race: Race) -> None:
    race(tritonops.nms, torchvision.ops.nms, *inputs.chain(4096), 0.5)


def test_batched_nms_20000x80(race: Race) -> None:
    race(tritonops.batched_nms, torchvision.ops.batched_nms, *detections(20_000), inputs.labels(20_000, 80, 1), 0.5)


def nms_of_each_image(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int) -> list[Tensor]:
    return [torchvision.ops.nms(*image, iou_threshold)[:max_output] for image in zip(boxes, scores, strict=True)]


def same_without_padding(padded: tuple[Tensor, Tensor], lists: list[Tensor]) -> None:
    unpadded = [row[:count].tolist() for row, count in zip(*padded, strict=True)]
    assert unpadded == [kept.tolist() for kept in lists]


def test_nms_padded_16x4819_to_300(race: Race) -> None:
    boxes, scores = map(torch.stack, zip(*(detections(4819, seed) for seed in range(16)), strict=True))
    race(tritonops.nms_padded, nms_of_each_image, boxes, scores, 0.7, 300, agree=same_without_padding)
