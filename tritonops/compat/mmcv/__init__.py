"""MMCV's operators, with its names, arguments and results. An option that isn't implemented raises."""

from tritonops.compat.mmcv._attention import MultiScaleDeformableAttnFunction
from tritonops.compat.mmcv._deform_conv import deform_conv2d, modulated_deform_conv2d
from tritonops.compat.mmcv._losses import sigmoid_focal_loss
from tritonops.compat.mmcv._nms import batched_nms, nms, nms_rotated, soft_nms
from tritonops.compat.mmcv._overlaps import bbox_overlaps
from tritonops.compat.mmcv._roi_align import RoIAlign, RoIAlignRotated, roi_align, roi_align_rotated
from tritonops.compat.mmcv._roi_pool import (
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
    RoIPool,
    deform_roi_pool,
    roi_pool,
)
from tritonops.compat.mmcv._rotated import box_iou_rotated, diff_iou_rotated_2d

__all__ = [
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "ModulatedDeformRoIPoolPack",
    "MultiScaleDeformableAttnFunction",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "batched_nms",
    "bbox_overlaps",
    "box_iou_rotated",
    "deform_conv2d",
    "deform_roi_pool",
    "diff_iou_rotated_2d",
    "modulated_deform_conv2d",
    "nms",
    "nms_rotated",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "sigmoid_focal_loss",
    "soft_nms",
]
