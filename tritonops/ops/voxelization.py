"""Points into the cells of a grid. The public function is `tritonops.compat.mmcv.voxelization`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.wrapper import operator, unknown_size


@operator("points.voxelization")
def dynamic_voxelize(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Tensor:
    """Each point's cell as (z, y, x), or three times -1."""
    return points.new_empty(points.shape[0], 3, dtype=torch.int32)


@operator("points.voxelization", syncs=True)
def hard_voxelize(
    points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The first points of the first voxels, their cells as (z, y, x), and how many points each holds."""
    count = unknown_size()
    voxels = points.new_empty(count, max_points, points.shape[1])
    return voxels, points.new_empty(count, 3, dtype=torch.int32), points.new_empty(count, dtype=torch.int32)
