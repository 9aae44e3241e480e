"""Deformable attention beside the `grid_sample` steps that models fall back on without a compiled extension."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from bench.race import Race
from bench.workloads import both_passes, workload
from tritonops.testing.cases.attention import Shapes, attention, with_grid_sample
from tritonops.testing.inputs import generator

DEFORMABLE_DETR = ((100, 168), (50, 84), (25, 42), (13, 21))  # strides 8 to 64 of an 800 x 1344 image
RT_DETR = ((80, 80), (40, 40), (20, 20))  # strides 8 to 32 of a 640 x 640 image


def run(race: Race, wrt: tuple[int, ...], shapes: Shapes, centres: Tensor, spread: Tensor | float) -> None:
    """8 heads of 32 channels, with 4 points a level scattered around each of the `centres`, [B, queries, 2]."""
    arguments = attention(shapes, images=len(centres), queries=centres.shape[1], heads=8, points=4, channels=32)
    weights = arguments["attention_weights"]
    places = centres[:, :, None, None, None] + spread * torch.randn(*weights.shape, 2, generator=generator(1))
    # On this grid positions are exact, so both sides put a sample in the same cell and take the same slope.
    arguments["sampling_locations"] = (4096 * places).round() / 4096
    arguments["attention_weights"] = weights / weights.sum((3, 4), keepdim=True)
    peer = partial(_peer, shapes)
    race(tritonops.ms_deform_attn, peer, *arguments.values(), wrt=wrt, peer_name="grid_sample", compiled=True)


def _peer(shapes: Shapes, value: Tensor, _shapes: Tensor, _starts: Tensor, *samples: Tensor) -> Tensor:
    """It has the shapes on the host, as models do, so it makes no sync."""
    return with_grid_sample(value, shapes, *samples)


@workload("ms_deform_attn", model="Deformable DETR encoder", size="22,323 queries, 4 levels")
@both_passes(0, 3, 4)
def test_encoder(race: Race, wrt: tuple[int, ...]) -> None:
    axes = [[(torch.arange(side) + 0.5) / side for side in shape] for shape in DEFORMABLE_DETR]
    centres = torch.cat([torch.cartesian_prod(y, x) for y, x in axes]).flip(1)
    two_cells = 2 / torch.tensor(DEFORMABLE_DETR).flip(1)[:, None]
    run(race, wrt, DEFORMABLE_DETR, centres[None], two_cells)


@workload("ms_deform_attn", model="Deformable DETR decoder", size="2 x 300 queries, 4 levels")
@both_passes(0, 3, 4)
def test_decoder(race: Race, wrt: tuple[int, ...]) -> None:
    run(race, wrt, DEFORMABLE_DETR, torch.rand(2, 300, 2, generator=generator()), 0.03)


@workload("ms_deform_attn", model="RT-DETR R50", size="4 x 300 queries, 3 levels")
@both_passes(0, 3, 4)
def test_rt_detr(race: Race, wrt: tuple[int, ...]) -> None:
    run(race, wrt, RT_DETR, torch.rand(4, 300, 2, generator=generator()), 0.05)
