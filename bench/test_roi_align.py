"""RoIAlign beside torchvision, as Mask R-CNN R50-FPN calls it on two 800 x 1344 images with 256 channels."""

import functools
from typing import Any

import pytest
import torch
import torchvision
from torch import Tensor

import tritonops
from bench.race import Race
from tritonops.testing.cases._rois import as_list, feature_map
from tritonops.testing.inputs import IMAGE_SIZE, generator
from tritonops.testing.table import tensors_in

passes = pytest.mark.parametrize("wrt", [(), (0,)], ids=["forward", "backward"])


def level(stride: int) -> Tensor:
    return feature_map(2, 256, IMAGE_SIZE[0] // stride, IMAGE_SIZE[1] // stride, seed=stride)


def proposals(count: int, smallest: int, octaves: int) -> Tensor:
    """[count, 5] RoIs inside the images, with sides from `smallest` pixels to `2 ** octaves` times that."""
    rng = generator()
    sides = smallest * 2 ** (octaves * torch.rand(count, 1, generator=rng))
    sizes = sides * torch.empty(count, 2).uniform_(0.75, 1.3, generator=rng)
    corners = torch.rand(count, 2, generator=rng) * (torch.tensor(IMAGE_SIZE[::-1]) - sizes)
    return torch.cat([torch.arange(count)[:, None] * 2 // count, corners, corners + sizes], 1)


def same_but_for_fused_positions(ours: Any, theirs: Any) -> None:
    """torchvision's GPU kernels fuse the arithmetic of a position, which moves it by up to 3e-5 cells on these maps."""
    for got, want in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * float(want.abs().max()))


@passes
@pytest.mark.parametrize(
    ("count", "bins", "sampling_ratio", "layout"),
    [
        pytest.param(512, 7, 2, torch.contiguous_format, id="512_7x7"),
        pytest.param(512, 7, -1, torch.contiguous_format, id="512_7x7_adaptive"),
        pytest.param(512, 7, 2, torch.channels_last, id="512_7x7_channels_last"),
        pytest.param(128, 14, 2, torch.contiguous_format, id="128_14x14"),
    ],
)
def test_roi_align(
    race: Race, count: int, bins: int, sampling_ratio: int, layout: torch.memory_format, wrt: tuple[int, ...]
) -> None:
    args = (level(8).contiguous(memory_format=layout), proposals(count, 112, 1), bins, 1 / 8, sampling_ratio)
    options: dict[str, Any] = {} if race.device.type == "cpu" else {"agree": same_but_for_fused_positions}
    race(tritonops.roi_align, torchvision.ops.roi_align, *args, wrt=wrt, cpu_bound=3, **options)


@passes
def test_multiscale_roi_align_1024(race: Race, wrt: tuple[int, ...]) -> None:
    maps = {str(stride): level(stride) for stride in (4, 8, 16, 32)}
    ours, peer = (
        functools.partial(library.MultiScaleRoIAlign(list(maps), 7, 2), image_shapes=[IMAGE_SIZE] * 2)
        for library in (tritonops, torchvision.ops)
    )
    options: dict[str, Any] = {} if race.device.type == "cpu" else {"agree": same_but_for_fused_positions}
    race(ours, peer, maps, as_list(proposals(1024, 32, 4), 2), wrt=wrt, **options)
