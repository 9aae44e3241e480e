"""Rotated RoIAlign beside `grid_sample`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import feature_map
from tritonops._core.tensors import tensors_in
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def pooled_by_grid_sample(features: Tensor, rois: Tensor, bins: int, scale: float, ratio: int) -> Tensor:
    """For one square map, and RoIs clear of its edges."""
    steps = (torch.arange(bins * ratio, device=rois.device) + 0.5) / (bins * ratio) - 0.5
    _, x, y, width, height, angle = rois.T[..., None, None]
    u, v = width * steps, height * steps[:, None]
    grid = torch.stack([x + u * angle.cos() + v * angle.sin(), y - u * angle.sin() + v * angle.cos()], -1)
    samples = grid_sample(features, grid.flatten(0, 1)[None] * (2 * scale / features.shape[3]) - 1, align_corners=False)
    return avg_pool2d(samples, ratio)[0].unflatten(1, (len(rois), bins)).transpose(0, 1)


def same_but_for_normalised_positions(ours: Any, theirs: Any) -> None:
    """`grid_sample` takes positions in [-1, 1], and rounding those moves a sample by up to 3e-5 cells on this map."""
    for got, want in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * float(want.abs().max()))


def _pooling() -> Race:
    low, extent = torch.tensor([0, 160, 160, 56, 56, -1.57]), torch.tensor([0, 704, 704, 150, 150, 3.14])
    args = feature_map(1, 256, 128, 128), low + extent * torch.rand(512, 6, generator=generator()), 7, 1 / 8, 2
    return Race(mmcv.roi_align_rotated, pooled_by_grid_sample, args, agree=same_but_for_normalised_positions)


WORKLOADS = (
    Workload(
        "roi_align_rotated",
        "Oriented R-CNN",
        "512 RoIs x 256 channels",
        _pooling,
        peer="grid_sample",
        compiled=True,
        wrt=(0,),
    ),
)
