"""Points into the cells of a grid."""

from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.types import Array, compute_type


def dynamic_voxelize(points: Array, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Array:
    """Each point's cell as (z, y, x), or three times -1. The grid is in float32, whatever the points' type."""
    size, low, high = np.array([voxel_size, coors_range[:3], coors_range[3:]], np.float32)[..., None]
    grid = np.floor(((high - low) / size).astype(np.float64) + 0.5)  # halves go up
    positions = np.ascontiguousarray(points[:, :3].T, compute_type(points))  # NumPy is slow along rows of three
    with np.errstate(all="ignore"):
        cells = np.floor((positions - low) / size)
    inside = ((cells >= 0) & (cells < grid)).all(0)
    return np.where(inside, cells[::-1], -1).astype(np.int32).T


def hard_voxelize(
    points: Array, voxel_size: Sequence[float], coors_range: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Array, Array, Array]:
    """The first `max_points` points of each of the `max_voxels` cells that the cloud reaches first."""
    cells = dynamic_voxelize(points, voxel_size, coors_range)
    inside = np.flatnonzero(cells[:, 0] >= 0)
    numbers = np.ravel_multi_index([axis[inside] for axis in cells.T], cells.max(0, initial=0) + 1)
    by_cell = np.argsort(numbers, kind="stable")
    members = inside[by_cell]
    starts = np.flatnonzero(np.diff(numbers[by_cell], prepend=-1))
    sizes = np.diff(starts, append=len(members))

    kept = np.argsort(members[starts])[:max_voxels]
    starts, counts = starts[kept], np.minimum(sizes[kept], max_points)
    voxel = np.repeat(np.arange(len(kept)), counts)
    slot = np.arange(len(voxel)) - (np.cumsum(counts) - counts)[voxel]
    voxels = np.zeros((len(kept), max_points, points.shape[1]), points.dtype)
    voxels[voxel, slot] = points[members[starts[voxel] + slot]]
    return voxels, cells[members[starts]], counts.astype(np.int32)
