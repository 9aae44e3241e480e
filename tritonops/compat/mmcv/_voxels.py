"""MMCV's voxelisation of point clouds, and its reductions over voxels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonops._core.checks import check_tensor, checked_flag, checked_float, checked_int, checked_items
from tritonops._core.sizes import unusual
from tritonops.ops.scatter import scatter_points
from tritonops.ops.voxelization import dynamic_voxelize, hard_voxelize

MAX_CELLS = 2_000_000  # along one axis, so that a cell's number fits in 63 bits


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`mmcv.ops.voxelization`: groups points by the cell of a grid that each lies in.

    Voxels come in the order of their first points, and the points of each in input order. A point that is off the grid,
    or whose position isn't finite, belongs to no voxel. There is no gradient.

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
    sizes, bounds = _checked_grid(voxel_size, "coors_range", coors_range)
    max_points, max_voxels = checked_int("max_points", max_points, -1, 2**30), checked_int("max_voxels", max_voxels, -1)
    checked_flag("deterministic", deterministic)
    if max_points == -1 or max_voxels == -1:
        return dynamic_voxelize(points, sizes, bounds)
    if max_points == 0:
        raise ValueError("max_points must be positive, or -1 for dynamic voxelisation, got 0")
    return hard_voxelize(points, sizes, bounds, max_points, min(max_voxels, 2**30))


def _checked_grid(voxel_size: Any, range_name: str, coors_range: Any) -> tuple[list[float], list[float]]:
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


def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str = "max") -> tuple[Tensor, Tensor]:
    """`mmcv.ops.dynamic_scatter`: reduces the features of the points that have the same coordinates.

    Of equal maxima the first point gets the gradient, and NaN never wins. Both passes repeat bit for bit.

    Args:
        feats: `[N, C]`, of any floating-point type.
        coors: integers `[N, D]`. A point with a negative coordinate belongs to no voxel.
        reduce_type: `"max"`, `"sum"` or `"mean"`.

    Returns:
        The voxels' features `[M, C]` and coordinates `[M, D]`, in the types of the arguments, and in ascending order of
        the coordinates, the first column first. Differentiable in `feats`.
    """
    return scatter_points(feats, coors, reduce_type)[:2]


class Voxelization(nn.Module):
    """`voxelization` as a module. `max_voxels` may be a pair: for training, and for evaluation."""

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
        sizes, bounds = _checked_grid(voxel_size, "point_cloud_range", point_cloud_range)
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
