"""MMCV's voxelisation of point clouds, and its reductions over voxels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonops._core.checks import checked_flag
from tritonops.ops.scatter import dynamic_scatter
from tritonops.ops.voxelization import checked_grid, voxelization


class Voxelization(nn.Module):
    """`voxelization` as a module. `max_voxels` may be a pair: for training, and for evaluation.

    `grid_size` and `pcd_shape` are MMCV's, which round halves to even: a range of 2.5 cells has a `grid_size` of 2, and
    points in 3 cells.
    """

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic = max_num_points, deterministic
        limits: Any = max_voxels
        is_pair = isinstance(limits, Sequence) or getattr(limits, "ndim", 0) > 0
        self.max_voxels = tuple(limits) if is_pair else (limits, limits)
        if len(self.max_voxels) != 2:
            raise ValueError(f"max_voxels must be an integer or a pair of them, got {max_voxels!r}")
        sizes, bounds = checked_grid(voxel_size, "point_cloud_range", point_cloud_range)
        size, low, high = torch.tensor([sizes, bounds[:3], bounds[3:]], dtype=torch.float32)
        self.grid_size = ((high - low) / size).round().long()
        self.pcd_shape = [1, self.grid_size[1], self.grid_size[0]]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        limits = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, *limits, self.deterministic)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "max_num_points", "max_voxels", "deterministic"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class DynamicScatter(nn.Module):
    """`dynamic_scatter` as a module, with the mean or the maximum. As in MMCV, the grid is stored and never read.

    A batch has each point's cloud as a first coordinate, and takes one call.
    """

    def __init__(self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = checked_flag("average_points", average_points)

    def forward_single(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_single(points, coors)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "average_points"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
