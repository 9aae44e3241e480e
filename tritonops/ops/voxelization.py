"""Points into the cells of a grid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float, checked_int, checked_items
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator, unknown_size

MAX_CELLS = 2_000_000  # along one axis, so that a cell's number fits in 63 bits


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`mmcv.ops.voxelization`: groups points by their cell of a grid.

    Voxels come in the order of their first points, and the points of each in input order. A point that is off the grid,
    or whose position isn't finite, belongs to no voxel. There is no gradient.

    `voxel_size` and `coors_range` are rounded to float32. An axis has `(max - min) / size` cells, computed in float32
    and rounded to the nearest integer, halves up, so the grid may end up to half a cell from `max`. The limit is
    2,000,000 cells an axis. A point's cell is `floor((x - min) / size)`, in float64 for float64 points and otherwise in
    float32.

    Args:
        points: `[N, C]` as `(x, y, z, ...)`.
        voxel_size: `(x, y, z)`.
        coors_range: `(x_min, y_min, z_min, x_max, y_max, z_max)`, which is rounded to a whole number of cells.
        max_points: how many points a voxel keeps, or -1 for dynamic voxelisation.
        max_voxels: how many voxels are kept, or -1 for dynamic voxelisation.
        deterministic: has no effect, since the result always is.

    Returns:
        The voxels `[M, max_points, C]`, padded with zeros; their cells, int32 `[M, 3]` as `(z, y, x)`; and their
        numbers of points, int32 `[M]`. If dynamic, only each point's cell, int32 `[N, 3]`, with -1 throughout for none.
    """
    check_tensor("points", points, "N", "C")
    if unusual(points.shape[1] < 3, "points without three coordinates"):
        raise ValueError(f"points must have at least 3 columns, got shape {list(points.shape)}")
    if unusual(points.shape[0] > 2**30, "more than 2**30 points"):
        raise ValueError(f"points must have at most 2**30 rows, got shape {list(points.shape)}")
    sizes, bounds = checked_grid(voxel_size, "coors_range", coors_range)
    max_points, max_voxels = checked_int("max_points", max_points, -1, 2**30), checked_int("max_voxels", max_voxels, -1)
    checked_flag("deterministic", deterministic)
    if max_points == -1 or max_voxels == -1:
        return dynamic_voxelize(points, sizes, bounds)
    if max_points == 0:
        raise ValueError("max_points must be positive, or -1 for dynamic voxelisation, got 0")
    return hard_voxelize(points, sizes, bounds, max_points, min(max_voxels, 2**30))


def checked_grid(voxel_size: Any, range_name: str, coors_range: Any) -> tuple[list[float], list[float]]:
    sizes = _checked_numbers("voxel_size", voxel_size, 3, 1e-37)
    bounds = _checked_numbers(range_name, coors_range, 6, -1e38)
    for size, low, high in zip(sizes, bounds[:3], bounds[3:], strict=True):
        if low > high:
            raise ValueError(f"{range_name} must be three minima and then their maxima, got {bounds}")
        if high - low + 2**-24 * (abs(low) + abs(high)) > MAX_CELLS * size:  # rounding may move each end outwards
            raise ValueError(
                f"voxel_size must divide {range_name} into at most {MAX_CELLS:,} cells along each axis, "
                f"got {sizes} and {bounds}"
            )
    return sizes, bounds


def _checked_numbers(name: str, values: Any, count: int, least: float) -> list[float]:
    """Within float32's range, with room for a difference."""
    items = checked_items(name, values.tolist() if isinstance(values, Tensor) else values)
    if len(items) != count:
        raise ValueError(f"{name} must have {count} numbers, got {len(items)}")
    return [checked_float(name, item, least, 1e38) for item in items]


@operator("points.voxelization", "_ _")
def dynamic_voxelize(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Tensor:
    """Each point's cell as (z, y, x), or three times -1."""
    return points.new_empty(points.shape[0], 3, dtype=torch.int32)


@operator("points.voxelization", "_ _", syncs=True)
def hard_voxelize(
    points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The first points of the first voxels, their cells as (z, y, x), and how many points each holds."""
    count = unknown_size()
    voxels = points.new_empty(count, max_points, points.shape[1])
    return voxels, points.new_empty(count, 3, dtype=torch.int32), points.new_empty(count, dtype=torch.int32)
