"""CARAFE beside `unfold` and a sum of products."""

import torch
from torch import Tensor
from torch.nn import functional

from tritonops._cases.deformable.carafe import upsampling
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _carafe() -> Race:
    def peer(features: Tensor, masks: Tensor, side: int, _groups: int, scale: int) -> Tensor:
        images, channels, height, width = features.shape
        patches = functional.unfold(features, side, padding=side // 2).view(images, channels, -1, height, width)
        weights = masks.view(images, -1, height, scale, width, scale)
        return torch.einsum("nckyx,nkyixj->ncyixj", patches, weights).flatten(4).flatten(2, 3)

    return Race(mmcv.carafe, peer, tuple(upsampling((1, 256, 25, 42), 5, 1, 2).values()))


WORKLOADS = (Workload("carafe", "FPN-CARAFE", "256 x 25 x 42, doubled", _carafe, peer="torch", wrt=(0, 1)),)
