"""Box operators beside torchvision. 100 x 268,569 is Faster R-CNN matching ground truth to its anchors."""

import functools

import pytest
import torchvision
from torch import Tensor

import tritonops
from bench.race import Race
from tritonops.testing.inputs import clustered_boxes

ious = pytest.mark.parametrize("name", ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"])
slow_on_cpu = functools.partial(pytest.param, marks=pytest.mark.slow_on_cpu)


def two_box_sets(shape: str) -> list[Tensor]:
    """On two interleaved grids, so no two boxes just touch, where the peer's gradient varies with torch."""
    sets = [clustered_boxes(int(count), seed) for seed, count in enumerate(shape.split("x"))]
    return [(boxes * 64).round() / 64 + shift for boxes, shift in zip(sets, (0, 1 / 128), strict=True)]


@pytest.mark.parametrize("shape", ["5000x5000", "100x268569"])
@ious
def test_iou_forward(race: Race, name: str, shape: str) -> None:
    cpu_bound = 2 if shape == "5000x5000" else None
    race(getattr(tritonops, name), getattr(torchvision.ops, name), *two_box_sets(shape), cpu_bound=cpu_bound)


@pytest.mark.parametrize("shape", ["1000x1000", slow_on_cpu("5000x5000"), slow_on_cpu("100x268569")])
@ious
def test_iou_backward(race: Race, name: str, shape: str) -> None:
    race(getattr(tritonops, name), getattr(torchvision.ops, name), *two_box_sets(shape), wrt=(0, 1))


def check_each_image(targets: list[Tensor]) -> None:
    """The test that torchvision's detectors apply to their targets; it has no function of its own there."""
    if any((boxes[:, 2:] <= boxes[:, :2]).any() for boxes in targets):
        raise ValueError("a box has no positive width or height")


def test_check_boxes_16x100(race: Race) -> None:
    targets = [clustered_boxes(100, seed).to(race.device) for seed in range(16)]
    race(tritonops.check_boxes, check_each_image, targets)
    # Both return nothing for good boxes, so agreeing also means refusing the same bad one.
    targets[-1][-1, 2] = targets[-1][-1, 0]
    for check in tritonops.check_boxes, check_each_image:
        with pytest.raises(ValueError, match="box"):
            check(targets)
