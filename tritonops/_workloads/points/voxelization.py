"""Voxelisation beside the same steps written with torch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tritonops._cases.points.voxelization import PILLARS, SECOND, Grid, scan
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def cells_in_torch(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], *_limits: int) -> Tensor:
    size, low, high = points.new_tensor([voxel_size, coors_range[:3], coors_range[3:]])
    cells = ((points[:, :3] - low) / size).floor()
    inside = ((cells >= 0) & (cells < ((high - low) / size).round())).all(1, keepdim=True)
    return cells.flip(1).where(inside, -1).int()


def grouped(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The points that have a voxel, the voxel of each, and the voxels' sizes. `unique` over rows is much slower."""
    inside = (coors >= 0).all(1).nonzero()[:, 0]
    z, y, x = coors[inside].long().unbind(1)
    _, owners, sizes = (z << 42 | y << 21 | x).unique(return_inverse=True, return_counts=True)
    return inside, owners, sizes


def _voxels_in_torch(
    points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    cells = cells_in_torch(points, voxel_size, coors_range)
    inside, owners, sizes = grouped(cells)
    members, starts = inside[owners.argsort(stable=True)], sizes.cumsum(0) - sizes
    kept, slots = members[starts].argsort()[:max_voxels], torch.arange(max_points, device=points.device)
    chosen = members[(starts[kept, None] + slots).clamp(max=len(members) - 1)]
    voxels = points[chosen].where((slots < sizes[kept, None])[..., None], 0)
    return voxels, cells[chosen[:, 0]], sizes[kept].clamp(max=max_points).int()


def cloud(count: int, crowded: bool) -> Tensor:
    return scan(1).repeat(count, 1) if crowded else scan(count)


def _voxelize(count: int, grid: Grid, max_points: int, max_voxels: int, crowded: bool = False) -> Race:
    peer = cells_in_torch if max_points == -1 else _voxels_in_torch
    return Race(mmcv.voxelization, peer, (cloud(count, crowded), *grid, max_points, max_voxels))


_Voxelize = partial(Workload, "voxelization", peer="torch")
WORKLOADS = (
    _Voxelize("PointPillars", "120,000 points to 16,000 x 32", partial(_voxelize, 120_000, PILLARS, 32, 16_000)),
    _Voxelize("SECOND", "120,000 points to 40,000 x 5", partial(_voxelize, 120_000, SECOND, 5, 40_000)),
    _Voxelize("dynamic PointPillars", "120,000 points", partial(_voxelize, 120_000, PILLARS, -1, -1)),
    _Voxelize(None, "1,200,000 points", partial(_voxelize, 1_200_000, PILLARS, 32, 16_000), slow=True),
    _Voxelize(None, "120,000 points in one voxel", partial(_voxelize, 120_000, PILLARS, 32, 16_000, True)),
)
