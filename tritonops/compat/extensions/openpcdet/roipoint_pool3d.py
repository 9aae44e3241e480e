"""`roipoint_pool3d_cuda`."""

from torch import Tensor

from tritonops.compat.extensions.openpcdet._boxes import MARGIN, as_mmcvs
from tritonops.compat.mmcv._entries.pool3d import roipoint_pool3d_forward

__all__ = ["forward"]


def forward(
    xyz: Tensor, boxes3d: Tensor, pts_feature: Tensor, pooled_features: Tensor, pooled_empty_flag: Tensor
) -> None:
    boxes = as_mmcvs("boxes3d", boxes3d, "B", "M", margin=MARGIN)
    roipoint_pool3d_forward(xyz, boxes, pts_feature, pooled_features, pooled_empty_flag)
