"""RoIAlign beside torchvision, as Mask R-CNN R50-FPN calls it on two 800 x 1344 images with 256 channels.

torchvision rounds a position to float32, which moves it by up to 3e-5 cells on these maps, so its float64 judges us.
"""

import functools

import pytest
import torch
from torch import Tensor

import tritonops
from bench.peers import torchvision
from bench.race import Race
from bench.workloads import both_passes, sweep, workload
from tritonops._cases.inputs import IMAGE_SIZE, generator
from tritonops._cases.roi.inputs import as_list, feature_map


def level(stride: int) -> Tensor:
    return feature_map(2, 256, IMAGE_SIZE[0] // stride, IMAGE_SIZE[1] // stride, seed=stride)


def proposals(count: int, smallest: int, octaves: int) -> Tensor:
    """[count, 5] RoIs inside the images, with sides from `smallest` pixels to `2 ** octaves` times that."""
    rng = generator()
    sides = smallest * 2 ** (octaves * torch.rand(count, 1, generator=rng))
    sizes = sides * torch.empty(count, 2).uniform_(0.75, 1.3, generator=rng)
    corners = torch.rand(count, 2, generator=rng) * (torch.tensor(IMAGE_SIZE[::-1]) - sizes)
    return torch.cat([torch.arange(count)[:, None] * 2 // count, corners, corners + sizes], 1)


@workload("roi_align", model="Mask R-CNN R50-FPN", size="{count} RoIs to {bins} x {bins}{variant}")
@both_passes(0)
@pytest.mark.parametrize(
    ("count", "bins", "variant"),
    [
        pytest.param(512, 7, "", id="box_head"),
        pytest.param(512, 7, ", adaptive", id="adaptive"),
        pytest.param(512, 7, ", channels last", id="channels_last"),
        pytest.param(128, 14, "", id="mask_head"),
    ],
)
def test_roi_align(race: Race, count: int, bins: int, variant: str, wrt: tuple[int, ...]) -> None:
    features = level(8).contiguous(memory_format=torch.channels_last) if "channels" in variant else level(8)
    args = (features, proposals(count, 112, 1), bins, 1 / 8, -1 if "adaptive" in variant else 2)
    race(tritonops.roi_align, torchvision.ops.roi_align, *args, wrt=wrt, cpu_bound=3, judge_in_float64=True)


@sweep("roi_align", "RoIs of 256 channels", [8, 32, 128, 512], large=[2048, 8192])
@both_passes(0)
def test_roi_align_sweep(race: Race, size: int, wrt: tuple[int, ...]) -> None:
    args = (level(8), proposals(size, 112, 1), 7, 1 / 8, 2)
    race(tritonops.roi_align, torchvision.ops.roi_align, *args, wrt=wrt, judge_in_float64=True)


@workload("multiscale_roi_align", model="Mask R-CNN R50-FPN", size="1,024 RoIs on four levels")
@both_passes(0)
def test_multiscale_roi_align(race: Race, wrt: tuple[int, ...]) -> None:
    maps = {str(stride): level(stride) for stride in (4, 8, 16, 32)}
    pooler = functools.cache(lambda: torchvision.ops.MultiScaleRoIAlign(list(maps), 7, 2))

    def ours(maps: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        return tritonops.multiscale_roi_align(list(maps.values()), boxes, 7, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2)

    def peer(maps: dict[str, Tensor], boxes: list[Tensor]) -> Tensor:
        return pooler()(maps, boxes, [IMAGE_SIZE] * 2)

    race(ours, peer, maps, as_list(proposals(1024, 32, 4), 2), wrt=wrt, judge_in_float64=True)
