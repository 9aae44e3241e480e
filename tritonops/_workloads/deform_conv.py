"""Deformable convolution beside torchvision: a 3 x 3 layer of ResNet-50's fourth stage on an 800 x 1344 image."""

import tritonops
from tritonops._cases.deformable.deform_conv import convolution
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload


def _layer() -> Race:
    arguments = convolution((1, 256, 50, 84), 256, (3, 3), padding=(1, 1))
    return Race(tritonops.deform_conv2d, torchvision.ops.deform_conv2d, [*arguments.values()])


WORKLOADS = (
    Workload("deform_conv2d", "DCNv2 R50", "3 x 3 on 256 x 50 x 84", _layer, wrt=(0, 1, 2, 3, 7), cpu_bound=3),
)
