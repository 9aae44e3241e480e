"""Deformable attention beside the `grid_sample` steps that models fall back on without a compiled extension."""

from functools import partial

import pytest
import torch
from torch import Tensor

import tritonops
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops._cases.deformable.attention import Shapes, attention, with_grid_sample
from tritonops._cases.inputs import generator


def pyramid(height: int, width: int, levels: int) -> Shapes:
    """An image's maps, from stride 8 on."""
    return [(-(-height // stride), -(-width // stride)) for stride in (8, 16, 32, 64)[:levels]]


def run(race: Race, wrt: tuple[int, ...], shapes: Shapes, centres: Tensor, spread: Tensor | float) -> None:
    """8 heads of 32 channels, with 4 points a level scattered around each of the `centres`, [B, queries, 2]."""
    arguments = attention(shapes, images=len(centres), queries=centres.shape[1], heads=8, points=4, channels=32)
    weights = arguments["attention_weights"]
    places = centres[:, :, None, None, None] + spread * torch.randn(*weights.shape, 2, generator=generator(1))
    # On this grid the peer's float32 positions are exact too, so both sides take the same slope.
    arguments["sampling_locations"] = (4096 * places).round() / 4096
    arguments["attention_weights"] = weights / weights.sum((3, 4), keepdim=True)
    peer = partial(_peer, shapes)
    race(tritonops.ms_deform_attn, peer, *arguments.values(), wrt=wrt, peer_name="grid_sample", compiled=True)


def _peer(shapes: Shapes, value: Tensor, _shapes: Tensor, _starts: Tensor, *samples: Tensor) -> Tensor:
    """It has the shapes on the host, as models do, so it makes no sync."""
    return with_grid_sample(value, shapes, *samples)


@workload("ms_deform_attn", model="Deformable DETR encoder", size="every cell of {height} x {width}, 4 levels")
@both_passes(0, 3, 4)
@pytest.mark.parametrize(("height", "width"), [(320, 512), pytest.param(800, 1344, marks=pytest.mark.slow_on_cpu)])
def test_encoder(race: Race, wrt: tuple[int, ...], height: int, width: int) -> None:
    shapes = pyramid(height, width, 4)
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in shapes]
    centres = torch.cat([torch.cartesian_prod(y, x) for y, x in axes]).flip(1)
    two_cells = 2 / torch.tensor(shapes).flip(1)[:, None]
    run(race, wrt, shapes, centres[None], two_cells)


@workload("ms_deform_attn", model="Deformable DETR decoder", size="2 x 300 queries, 4 levels")
@both_passes(0, 3, 4)
def test_decoder(race: Race, wrt: tuple[int, ...]) -> None:
    run(race, wrt, pyramid(800, 1344, 4), torch.rand(2, 300, 2, generator=generator()), 0.03)


@workload("ms_deform_attn", model="RT-DETR R50", size="2 x 300 queries, 3 levels")
@both_passes(0, 3, 4)
def test_rt_detr(race: Race, wrt: tuple[int, ...]) -> None:
    run(race, wrt, pyramid(640, 640, 3), torch.rand(2, 300, 2, generator=generator()), 0.05)
