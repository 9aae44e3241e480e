"""Marching cubes beside scikit-image, which always runs on the CPU and has no gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._workloads.peers import Library
from tritonops._workloads.workload import Race, Workload, sweep

skimage = Library("skimage")


def bumpy_ball(size: int) -> Tensor:
    axis = torch.linspace(-1, 1, size)
    x, y, z = axis, axis[:, None], axis[:, None, None]
    return (x * x + y * y + z * z).sqrt() + 0.04 * (6 * x).cos() * (8 * y).cos() * (10 * z).cos()


def same_area(ours: tuple[list[Tensor], list[Tensor]], peers: tuple[Any, ...]) -> None:
    area = skimage.measure.mesh_surface_area(ours[0][0].numpy(force=True), ours[1][0].numpy(force=True))
    torch.testing.assert_close(float(area), float(skimage.measure.mesh_surface_area(*peers[:2])), rtol=1e-3, atol=0)


def _ball(size: int) -> Race:
    volume = bumpy_ball(size)
    return Race(
        lambda batch: tritonops.marching_cubes(batch, 0.8, return_local_coords=False),
        lambda _: skimage.measure.marching_cubes(volume.numpy(), 0.8),
        (volume[None],),
        agree=same_area,
    )


_Cubes = partial(Workload, "marching_cubes", peer="scikit-image", wrt=(0,), peer_backward=False)
WORKLOADS = (
    _Cubes("DeepSDF", "256 x 256 x 256", partial(_ball, 256)),
    *sweep("marching_cubes", "points on each side", _ball, [16, 32, 64, 128], [256], peer="scikit-image"),
)
