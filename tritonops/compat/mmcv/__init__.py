"""MMCV's operators, with its names, arguments and results."""

from tritonops.compat.mmcv._attention import MultiScaleDeformableAttnFunction
from tritonops.compat.mmcv._carafe import CARAFE, CARAFENaive, CARAFEPack, carafe, carafe_naive
from tritonops.compat.mmcv._deform_conv import deform_conv2d, modulated_deform_conv2d
from tritonops.compat.mmcv._losses import sigmoid_focal_loss
from tritonops.compat.mmcv._masked_conv import MaskedConv2d, masked_conv2d
from tritonops.compat.mmcv._neighbourhoods import (
    ball_query,
    furthest_point_sample,
    furthest_point_sample_with_dist,
    gather_points,
    grouping_operation,
    knn,
    three_interpolate,
    three_nn,
)
from tritonops.compat.mmcv._nms import batched_nms, nms, nms_match, nms_quadri, nms_rotated, soft_nms
from tritonops.compat.mmcv._oriented import active_rotated_filter, rotated_feature_align
from tritonops.compat.mmcv._overlaps import bbox_overlaps
from tritonops.compat.mmcv._quadrilaterals import box_iou_quadri, points_in_polygons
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
from tritonops.compat.mmcv._solids import (
    boxes_iou3d,
    boxes_overlap_bev,
    diff_iou_rotated_3d,
    nms3d,
    nms3d_normal,
    points_in_boxes_all,
    points_in_boxes_cpu,
    points_in_boxes_part,
)
from tritonops.compat.mmcv._voxels import DynamicScatter, Voxelization, dynamic_scatter, voxelization

__all__ = [
    "CARAFE",
    "CARAFENaive",
    "CARAFEPack",
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "DynamicScatter",
    "MaskedConv2d",
    "ModulatedDeformRoIPoolPack",
    "MultiScaleDeformableAttnFunction",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPool",
    "Voxelization",
    "active_rotated_filter",
    "ball_query",
    "batched_nms",
    "bbox_overlaps",
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_overlap_bev",
    "carafe",
    "carafe_naive",
    "deform_conv2d",
    "deform_roi_pool",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "dynamic_scatter",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "gather_points",
    "grouping_operation",
    "knn",
    "masked_conv2d",
    "modulated_deform_conv2d",
    "nms",
    "nms3d",
    "nms3d_normal",
    "nms_match",
    "nms_quadri",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "points_in_polygons",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "rotated_feature_align",
    "sigmoid_focal_loss",
    "soft_nms",
    "three_interpolate",
    "three_nn",
    "voxelization",
]
