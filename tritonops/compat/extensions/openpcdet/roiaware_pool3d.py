"""`roiaware_pool3d_cuda`, which also finds the points in boxes."""

from torch import Tensor

from tritonops.compat.extensions.openpcdet._boxes import CPU_MARGIN, MARGIN, as_mmcvs
from tritonops.compat.mmcv._entries.boxes import points_in_boxes_cpu_forward, points_in_boxes_part_forward
from tritonops.compat.mmcv._entries.pool3d import roiaware_pool3d_backward as backward
from tritonops.compat.mmcv._entries.pool3d import roiaware_pool3d_forward

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]


def forward(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, argmax: Tensor, pts_idx_of_voxels: Tensor, pooled_features: Tensor,
    pool_method: int,
) -> None:  # fmt: skip
    """The margin doesn't move the cells, so the boxes can't be grown by it."""
    outputs = argmax, pts_idx_of_voxels, pooled_features
    roiaware_pool3d_forward(as_mmcvs("rois", rois, "R"), pts, pts_feature, *outputs, pool_method, margin=MARGIN)


def points_in_boxes_gpu(boxes: Tensor, pts: Tensor, box_idx_of_points: Tensor) -> None:
    points_in_boxes_part_forward(as_mmcvs("boxes", boxes, "B", "T", margin=MARGIN), pts, box_idx_of_points)


def points_in_boxes_cpu(boxes: Tensor, pts: Tensor, pts_indices: Tensor) -> None:
    points_in_boxes_cpu_forward(as_mmcvs("boxes", boxes, "T", margin=CPU_MARGIN), pts, pts_indices)
