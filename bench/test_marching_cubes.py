"""Marching cubes beside scikit-image, which always runs on the CPU."""

from typing import Any

import pytest
import skimage.measure
import torch
from torch import Tensor

import tritonops
from bench.race import Race


def bumpy_ball(size: int) -> Tensor:
    axis = torch.linspace(-1, 1, size)
    x, y, z = axis, axis[:, None], axis[:, None, None]
    return (x * x + y * y + z * z).sqrt() + 0.04 * (6 * x).cos() * (8 * y).cos() * (10 * z).cos()


def same_area(ours: tuple[list[Tensor], list[Tensor]], peers: tuple[Any, ...]) -> None:
    area = skimage.measure.mesh_surface_area(ours[0][0].numpy(force=True), ours[1][0].numpy(force=True))
    assert area == pytest.approx(skimage.measure.mesh_surface_area(*peers[:2]), rel=1e-3)


@pytest.mark.parametrize(("size", "cpu_bound"), [pytest.param(64, None, id="64"), pytest.param(256, 2, id="256")])
def test_marching_cubes(race: Race, size: int, cpu_bound: float | None) -> None:
    volume = bumpy_ball(size)
    race(
        lambda volume: tritonops.marching_cubes(volume[None], 0.8, return_local_coords=False),
        lambda _: skimage.measure.marching_cubes(volume.numpy(), 0.8),
        volume,
        agree=same_area,
        cpu_bound=cpu_bound,
        peer_name="scikit-image",
    )
