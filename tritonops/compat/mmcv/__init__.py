"""MMCV's operators, with its names, arguments and results."""

from tritonops.compat.mmcv._attention import MultiScaleDeformableAttnFunction
from tritonops.compat.mmcv._carafe import CARAFE, CARAFENaive, CARAFEPack
from tritonops.compat.mmcv._deform_conv import deform_conv2d, modulated_deform_conv2d
from tritonops.compat.mmcv._losses import sigmoid_focal_loss
from tritonops.compat.mmcv._masked_conv import MaskedConv2d
from tritonops.compat.mmcv._nms import batched_nms, nms
from tritonops.compat.mmcv._overlaps import bbox_overlaps
from tritonops.compat.mmcv._pool3d import RoIAwarePool3d, RoIPointPool3d
from tritonops.compat.mmcv._roi_align import RoIAlign, RoIAlignRotated
from tritonops.compat.mmcv._roi_pool import (
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
    RoIPool,
    roi_pool,
)
from tritonops.compat.mmcv._voxels import DynamicScatter, Voxelization
from tritonops.ops.ball_query import ball_query
from tritonops.ops.carafe import carafe, carafe_naive
from tritonops.ops.deform_roi_pool import deform_roi_pool
from tritonops.ops.farthest import furthest_point_sample, furthest_point_sample_with_dist
from tritonops.ops.feature_align import rotated_feature_align
from tritonops.ops.grouping import gather_points, grouping_operation, three_interpolate
from tritonops.ops.masked_conv import masked_conv2d
from tritonops.ops.nearest import knn, three_nn
from tritonops.ops.nms_match import nms_match
from tritonops.ops.quadrilaterals import box_iou_quadri, nms_quadri, points_in_polygons
from tritonops.ops.roi_align_max import roi_align
from tritonops.ops.roi_align_rotated import roi_align_rotated
from tritonops.ops.rotated import box_iou_rotated, diff_iou_rotated_2d, nms_rotated
from tritonops.ops.rotated_filter import active_rotated_filter
from tritonops.ops.scatter import dynamic_scatter
from tritonops.ops.soft_nms import soft_nms
from tritonops.ops.solids import (
    boxes_iou3d,
    boxes_overlap_bev,
    diff_iou_rotated_3d,
    nms3d,
    nms3d_normal,
    points_in_boxes_all,
    points_in_boxes_cpu,
    points_in_boxes_part,
)
from tritonops.ops.voxelization import voxelization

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
    "RoIAwarePool3d",
    "RoIPointPool3d",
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
