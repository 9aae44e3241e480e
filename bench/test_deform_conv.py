"""Deformable convolution beside torchvision: a 3 x 3 layer of ResNet-50's fourth stage on an 800 x 1344 image."""

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops._cases.deformable.deform_conv import convolution


@workload("deform_conv2d", model="DCNv2 R50", size="3 x 3 on 256 x 50 x 84")
@both_passes(0, 1, 2, 3, 7)
def test_deform_conv2d(race: Race, wrt: tuple[int, ...]) -> None:
    arguments = convolution((1, 256, 50, 84), 256, (3, 3), padding=(1, 1))
    race(tritonops.deform_conv2d, torchvision.ops.deform_conv2d, *arguments.values(), wrt=wrt, cpu_bound=3)
