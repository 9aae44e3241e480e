"""Cases for voxelisation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops.compat import mmcv

Grid = tuple[Sequence[float], Sequence[float]]

SMALL: Grid = [1.0, 0.5, 2.0], [0.0, -0.5, -2.0, 3.0, 0.5, 2.0]
PILLARS: Grid = [0.16, 0.16, 4.0], [0.0, -39.68, -3.0, 69.12, 39.68, 1.0]
SECOND: Grid = [0.05, 0.05, 0.1], [0.0, -40.0, -3.0, 70.4, 40.0, 1.0]
FINE: Grid = [0.001, 0.001, 0.001], SECOND[1]  # 2 * 10**13 cells


def scan(count: int, seed: int = 0) -> Tensor:
    """[count, 4] as (x, y, z, intensity): a lidar's view ahead, dense near the sensor and near the ground."""
    reach, bearing, height, intensity = torch.rand(4, count, generator=generator(seed))
    distance, angle = 3 * 25 ** reach.square(), 1.6 * (bearing - 0.5)
    return torch.stack([distance * angle.cos(), distance * angle.sin(), 2.5 * height**4 - 1.7, intensity], 1)


def lattice(count: int, channels: int = 4) -> Tensor:
    """Points in and around `SMALL`, on eighths: exact in every type, and often on a border."""
    low, extent = torch.tensor([-0.25, -0.625, -2.125]), torch.tensor([28, 10, 34])
    positions = low + (torch.rand(count, 3, generator=generator()) * extent).floor() / 8
    return torch.cat([positions, torch.arange(count)[:, None] + torch.arange(channels - 3) / 8], 1)


def borders(count: int, grid: Grid) -> Tensor:
    """Points on the borders of cells, the grid's own among them, or one float32 to either side."""
    size, (low, high) = torch.tensor(grid[0], dtype=torch.float64), torch.tensor(grid[1]).double().view(2, 3)
    rng = generator()
    shares = (1.2 * torch.rand(count, 3, generator=rng) - 0.1).clamp(0, 1)
    positions = (low + (shares * (high - low) / size).round() * size).float()
    return positions.nextafter(positions + torch.randint(-1, 2, (count, 3), generator=rng))


def _call(points: Callable[[], Tensor], grid: Grid, max_points: int, max_voxels: int) -> Callable[[], dict[str, Any]]:
    options = {"voxel_size": grid[0], "coors_range": grid[1], "max_points": max_points, "max_voxels": max_voxels}
    return lambda: {"points": points(), **options}


ENTRIES = (
    Entry(
        mmcv.voxelization,
        (
            Sample("ordinary", _call(partial(lattice, 30), SMALL, 2, 7)),
            Sample("dynamic", _call(partial(lattice, 300), SMALL, -1, -1), own_kernels=True),
            Sample("several blocks", _call(partial(lattice, 600, 5), SMALL, 35, 100)),
            Sample("borders", _call(partial(borders, 200, SECOND), SECOND, 1, 200)),
            Sample("odd points", _call(lambda: spoiled(lattice(60)), SMALL, 3, 20)),
            Sample("odd points, dynamic", _call(lambda: spoiled(lattice(60)), SMALL, 5, -1)),
            Sample("past 2**31 cells", _call(lambda: scan(20).repeat(3, 1), FINE, 2, 15)),
            Sample("all outside", _call(lambda: lattice(5) + 100, SMALL, 2, 7)),
            Sample("a scan", _call(partial(scan, 120_000), PILLARS, 32, 16_000), large=True),
            Sample("no points", _call(partial(lattice, 0), SMALL, 2, 7), launches=False),
            Sample("no points, dynamic", _call(partial(lattice, 0), SMALL, -1, 7), launches=False),
        ),
        (
            BadCall("points", torch.ones(5, 2)),
            BadCall("points", torch.ones(1, 5, 4)),
            BadCall("points", torch.ones(1, 4).expand(2**30 + 1, 4)),
            BadCall("voxel_size", 0.5, TypeError),
            BadCall("voxel_size", [1, 1]),
            BadCall("voxel_size", [1, 0, 1]),
            BadCall("voxel_size", [1e-6, 1, 1]),
            BadCall("coors_range", [0, 0, 0, 1, 1, torch.inf]),
            BadCall("coors_range", [0, 2, 0, 1, 1, 1]),
            BadCall("max_points", 0),
            BadCall("max_points", 2.5, TypeError),
            BadCall("max_voxels", -2),
        ),
        syncs=1,
    ),
)
