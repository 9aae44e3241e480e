"""The points within a radius of each centre, found through a grid of voxels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_float, checked_int, detached
from tritonops._core.dtypes import INTEGERS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import MAX_COUNT, check_count, check_points, checked_triple


def voxel_query(
    max_range: int | Sequence[int], radius: float, nsample: int,
    xyz: Tensor, new_xyz: Tensor, new_coords: Tensor, point_indices: Tensor,
) -> Tensor:  # fmt: skip
    """Voxel R-CNN's query: the first points within a radius of each centre, among the voxels around it.

    The voxels are visited by rising z, then y, then x. Unlike in `ball_query`, a point at exactly `radius` counts.

    Args:
        max_range: how many voxels to look to either side along z, y and x, or along all three.
        radius: at least 0.
        nsample: the length of each list. A ball with fewer points repeats its first.
        xyz: `[N, 3]`, the points of all clouds.
        new_xyz: `[M, 3]`, the centres.
        new_coords: integers `[M, 4]`: each centre's cloud, and its voxel's z, y and x, which may be off the grid.
        point_indices: integers `[B, Z, Y, X]`: each voxel's row of `xyz`. Any other number, such as -1, is no point.

    Returns:
        int32 `[M, nsample]`, which index all of `xyz`. An empty ball is -1 and then zeros.
    """
    reach = checked_triple("max_range", max_range, 0, MAX_COUNT)
    radius, samples = checked_float("radius", radius, 0), checked_int("nsample", nsample, 0, MAX_COUNT)
    check_points("xyz", xyz, "N")
    check_points("new_xyz", new_xyz, "M")
    check_tensor("new_coords", new_coords, new_xyz.shape[0], 4, dtypes=INTEGERS)
    check_tensor("point_indices", point_indices, "B", "Z", "Y", "X", dtypes=INTEGERS)
    check_count("point_indices", math.prod(point_indices.shape[1:]), "voxels in a cloud")
    check_one_device(("xyz", "new_xyz", "new_coords", "point_indices"), (xyz, new_xyz, new_coords, point_indices))
    return _voxel_query(detached(xyz), detached(new_xyz), new_coords, point_indices, reach, radius, samples)


@operator("points.voxel_query", "_ 3, M 3, M 4, _ _ _ _")
def _voxel_query(
    points: Tensor, centres: Tensor, cells: Tensor, grid: Tensor, reach: Sequence[int], radius: float, samples: int
) -> Tensor:
    return points.new_empty(centres.shape[0], samples, dtype=torch.int32)
