"""Deformable convolution beside torchvision: a 3 x 3 layer of ResNet-50's fourth stage on two 800 x 1344 images."""

import pytest
import torchvision

import tritonops
from bench.race import Race
from tritonops.testing.cases.deform_conv import convolution


@pytest.mark.parametrize("wrt", [(), (0, 1, 2, 3, 7)], ids=["forward", "backward"])
def test_deform_conv2d_256x50x84(race: Race, wrt: tuple[int, ...]) -> None:
    arguments = convolution((2, 256, 50, 84), 256, (3, 3), padding=(1, 1))
    race(tritonops.deform_conv2d, torchvision.ops.deform_conv2d, *arguments.values(), wrt=wrt, cpu_bound=3)
