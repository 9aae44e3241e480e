"""MMCV's operators, with its names, arguments and results. An option that isn't implemented raises."""

from tritonops.compat.mmcv._nms import batched_nms, nms, nms_rotated, soft_nms
from tritonops.compat.mmcv._rotated import box_iou_rotated, diff_iou_rotated_2d

__all__ = ["batched_nms", "box_iou_rotated", "diff_iou_rotated_2d", "nms", "nms_rotated", "soft_nms"]
