"""RoIAlign beside torchvision, as Mask R-CNN R50-FPN calls it on two 800 x 1344 images with 256 channels.

torchvision rounds a position to float32, which moves it by up to 3e-5 cells on these maps, so its float64 judges us.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import IMAGE_SIZE, generator
from tritonops._cases.roi.inputs import feature_map
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload, sweep


def level(stride: int) -> Tensor:
    return feature_map(2, 256, IMAGE_SIZE[0] // stride, IMAGE_SIZE[1] // stride, seed=stride)


def proposals(count: int, smallest: int, octaves: int) -> Tensor:
    """[count, 5] RoIs inside the images, with sides from `smallest` pixels to `2 ** octaves` times that."""
    rng = generator()
    sides = smallest * 2 ** (octaves * torch.rand(count, 1, generator=rng))
    sizes = sides * torch.empty(count, 2).uniform_(0.75, 1.3, generator=rng)
    corners = torch.rand(count, 2, generator=rng) * (torch.tensor(IMAGE_SIZE[::-1]) - sizes)
    return torch.cat([torch.arange(count)[:, None] * 2 // count, corners, corners + sizes], 1)


def _single(count: int, bins: int = 7, ratio: int = 2, crowded: bool = False, **conversion: Any) -> Race:
    features, rois = level(8).to(**conversion), proposals(count, 112, 1)
    if crowded:
        rois[:, 1:] = torch.tensor([600, 400, 660, 470]) + 16 * torch.rand(count, 4, generator=generator())
    args = features, rois.to(features.dtype), bins, 1 / 8, ratio
    return Race(tritonops.roi_align, torchvision.ops.roi_align, args, judge_in_float64=True)


_Single = partial(Workload, "roi_align", "Mask R-CNN R50-FPN", wrt=(0,))
WORKLOADS = (
    _Single("512 RoIs to 7 x 7", partial(_single, 512)),
    _Single("512 RoIs to 7 x 7, adaptive", partial(_single, 512, ratio=-1)),
    _Single("512 RoIs to 7 x 7, channels last", partial(_single, 512, memory_format=torch.channels_last)),
    _Single("128 RoIs to 14 x 14", partial(_single, 128, 14)),
    _Single("128 RoIs to 7 x 7, crowded on one object", partial(_single, 128, crowded=True)),
    _Single("128 RoIs to 7 x 7, float16", partial(_single, 128, dtype=torch.float16), slow_backward=True),
    _Single("7 detections to 14 x 14", partial(_single, 7, 14)),
    *sweep("roi_align", "RoIs of 256 channels", _single, [8, 32, 128], [512, 2048, 8192], wrt=(0,)),
)
