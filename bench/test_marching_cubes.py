"""Marching cubes beside scikit-image, which always runs on the CPU and has no gradient."""

from typing import Any

import pytest
import torch
from torch import Tensor

import tritonops
from bench.peers import optional
from bench.race import Race
from bench.workloads import both_passes, sweep, workload

skimage = optional("skimage")


def bumpy_ball(size: int) -> Tensor:
    axis = torch.linspace(-1, 1, size)
    x, y, z = axis, axis[:, None], axis[:, None, None]
    return (x * x + y * y + z * z).sqrt() + 0.04 * (6 * x).cos() * (8 * y).cos() * (10 * z).cos()


def same_area(ours: tuple[list[Tensor], list[Tensor]], peers: tuple[Any, ...]) -> None:
    area = skimage.measure.mesh_surface_area(ours[0][0].numpy(force=True), ours[1][0].numpy(force=True))
    assert area == pytest.approx(skimage.measure.mesh_surface_area(*peers[:2]), rel=1e-3)


def race_marching_cubes(race: Race, size: int, wrt: tuple[int, ...] = (), cpu_bound: float | None = None) -> None:
    volume = bumpy_ball(size)
    race(
        lambda volume: tritonops.marching_cubes(volume[None], 0.8, return_local_coords=False),
        None if wrt else lambda _: skimage.measure.marching_cubes(volume.numpy(), 0.8),
        volume,
        wrt=wrt,
        agree=same_area,
        cpu_bound=cpu_bound,
        peer_name="scikit-image",
    )


@workload("marching_cubes", model="DeepSDF", size="256 x 256 x 256")
@both_passes(0)
def test_marching_cubes(race: Race, wrt: tuple[int, ...]) -> None:
    race_marching_cubes(race, 256, wrt, cpu_bound=2)


@sweep("marching_cubes", "points on each side", [16, 32, 64, 128], large=[256])
def test_marching_cubes_sweep(race: Race, size: int) -> None:
    race_marching_cubes(race, size)
