"""RoI pooling beside torchvision: Fast R-CNN's head on one pyramid level, and R-FCN's on 21 and 81 classes."""

import pytest
import torchvision
from torch import Tensor

import tritonops
from bench.race import Race
from tritonops.testing.cases._rois import feature_map
from tritonops.testing.inputs import clustered_boxes, labels

passes = pytest.mark.parametrize("wrt", [(), (0,)], ids=["forward", "backward"])


def proposals(count: int, stride: int) -> list[Tensor]:
    """Boxes of two 800 x 1344 images, clear of the map's last cells, where `ps_roi_pool`'s gradients differ."""
    boxes = clustered_boxes(count).clamp(max=1344 - 3 * stride)
    boxes[:, 1::2] = boxes[:, 1::2].clamp(max=800 - 3 * stride)
    images = labels(count, 2)
    return [boxes[(images == image) & (boxes[:, 2:] > boxes[:, :2]).all(1)] for image in range(2)]


@passes
def test_roi_pool_512x256(race: Race, wrt: tuple[int, ...]) -> None:
    arguments = feature_map(2, 256, 100, 168), proposals(512, 8), 7, 1 / 8
    race(tritonops.roi_pool, torchvision.ops.roi_pool, *arguments, wrt=wrt, cpu_bound=3)


@passes
@pytest.mark.parametrize("classes", [21, 81])
@pytest.mark.parametrize("name", ["ps_roi_pool", "ps_roi_align"])
def test_position_sensitive_512(race: Race, name: str, classes: int, wrt: tuple[int, ...]) -> None:
    arguments = feature_map(2, classes * 49, 50, 84), proposals(512, 16), 7, 1 / 16
    race(getattr(tritonops, name), getattr(torchvision.ops, name), *arguments, wrt=wrt, cpu_bound=3)
