"""MMCV's poolings of points in 3D boxes."""

from collections.abc import Sequence

from torch import Tensor, nn

from tritonops._core.checks import check_choice
from tritonops.ops.roiaware_pool import MODES, roiaware_pool3d
from tritonops.ops.roipoint_pool import roipoint_pool3d


class RoIPointPool3d(nn.Module):
    """`roipoint_pool3d` as a module."""

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(self, points: Tensor, point_features: Tensor, boxes3d: Tensor) -> tuple[Tensor, Tensor]:
        return roipoint_pool3d(points, point_features, boxes3d, self.num_sampled_points)

    def extra_repr(self) -> str:
        return f"num_sampled_points={self.num_sampled_points}"


class RoIAwarePool3d(nn.Module):
    """`roiaware_pool3d` as a module. As in MMCV, it stores its `mode` as 0 for `"max"` or 1 for `"avg"`."""

    def __init__(self, out_size: int | Sequence[int], max_pts_per_voxel: int = 128, mode: str = "max") -> None:
        super().__init__()
        check_choice("mode", mode, MODES)
        self.out_size, self.max_pts_per_voxel, self.mode = out_size, max_pts_per_voxel, MODES.index(mode)

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return roiaware_pool3d(rois, pts, pts_feature, self.out_size, self.max_pts_per_voxel, MODES[self.mode])

    def extra_repr(self) -> str:
        return f"out_size={self.out_size}, max_pts_per_voxel={self.max_pts_per_voxel}, mode={MODES[self.mode]}"
