"""`voxel_layer` of MMDetection3D's BEVFusion. It is MMCV's voxelisation, but gives cells as (x, y, z)."""

from collections.abc import Sequence

from torch import Tensor

from tritonops._core.checks import checked_int
from tritonops.compat.mmcv._entries.common import fill, fill_start
from tritonops.compat.mmcv._entries.points import dynamic_point_to_voxel_backward, dynamic_point_to_voxel_forward
from tritonops.ops.voxelization import voxelization

__all__ = ["dynamic_point_to_voxel_backward", "dynamic_point_to_voxel_forward", "dynamic_voxelize", "hard_voxelize"]


def dynamic_voxelize(
    points: Tensor, coors: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], ndim: int
) -> None:
    checked_int("NDim", ndim, 3, 3)
    cells = voxelization(points, voxel_size, coors_range, -1)
    assert isinstance(cells, Tensor)
    fill("coors", coors, cells.flip(1))


def hard_voxelize(
    points: Tensor, voxels: Tensor, coors: Tensor, num_points_per_voxel: Tensor, voxel_size: Sequence[float],
    coors_range: Sequence[float], max_points: int, max_voxels: int, ndim: int, deterministic: bool,
) -> int:  # fmt: skip
    checked_int("NDim", ndim, 3, 3)
    limits = checked_int("max_points", max_points, 1), checked_int("max_voxels", max_voxels)
    members, cells, counts = voxelization(points, voxel_size, coors_range, *limits)
    fill_start("voxels", voxels, members)
    fill_start("coors", coors, cells.flip(1))
    fill_start("num_points_per_voxel", num_points_per_voxel, counts)
    return len(cells)
