"""Deformable convolution beside torchvision: a 3 x 3 layer of ResNet-50's fourth stage on an 800 x 1344 image."""

from functools import partial

from torch import Tensor

import tritonops
from tritonops._cases.deformable.deform_conv import convolution
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _layer() -> Race:
    arguments = convolution((1, 256, 50, 84), 256, (3, 3), padding=(1, 1))
    return Race(tritonops.deform_conv2d, torchvision.ops.deform_conv2d, [*arguments.values()])


def _deform_conv(modulated: bool) -> Race:
    def ours(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        if modulated:
            return mmcv.modulated_deform_conv2d(input, offset, mask, weight, padding=1)
        return mmcv.deform_conv2d(input, offset, weight, padding=1)

    def peer(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(input, offset, weight, padding=1, mask=mask if modulated else None)

    layer = convolution((1, 512, 25, 42), 512, (3, 3), padding=(1, 1))
    return Race(ours, peer, [layer[name] for name in ("input", "offset", "weight", "mask")])


_Conv = partial(Workload, wrt=(0, 1, 2), slow_backward=True)


WORKLOADS = (
    Workload("deform_conv2d", "DCNv2 R50", "3 x 3 on 256 x 50 x 84", _layer, wrt=(0, 1, 2, 3, 7)),
    _Conv("compat.mmcv.deform_conv2d", "DCN R50", "512 x 25 x 42", partial(_deform_conv, False)),
    _Conv("compat.mmcv.modulated_deform_conv2d", "DCN R50", "512 x 25 x 42", partial(_deform_conv, True)),
)
