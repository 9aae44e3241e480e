"""Object detection operators: a Triton kernel on GPUs, a NumPy reference elsewhere, and the same answer on both."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tritonops import _early_run, compat  # noqa: F401
from tritonops._core.routing import backend
from tritonops.ops.attention import ms_deform_attn, ms_deform_attn_from_offsets
from tritonops.ops.ball_query import ball_query
from tritonops.ops.bev_pool import bev_pool
from tritonops.ops.boxes import (
    box_area,
    box_convert,
    check_boxes,
    clip_boxes_to_image,
    degenerate_boxes,
    remove_small_boxes,
)
from tritonops.ops.carafe import carafe, carafe_naive
from tritonops.ops.combined_nms import combined_non_max_suppression
from tritonops.ops.components import connected_components
from tritonops.ops.deform_conv import DeformConv2d, deform_conv2d
from tritonops.ops.deform_roi_pool import deform_roi_pool
from tritonops.ops.deform_sample import deform_sample
from tritonops.ops.dense_box import dense_box_loss
from tritonops.ops.farthest import furthest_point_sample, furthest_point_sample_with_dist, stack_farthest_point_sample
from tritonops.ops.feature_align import rotated_feature_align
from tritonops.ops.grouping import gather_points, grouping_operation, stack_three_interpolate, three_interpolate
from tritonops.ops.hungarian import hungarian_match
from tritonops.ops.linear_assignment import linear_sum_assignment
from tritonops.ops.losses import (
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
    sigmoid_focal_loss,
)
from tritonops.ops.marching_cubes import marching_cubes
from tritonops.ops.mask_overlap import mask_iou, mask_nms
from tritonops.ops.masked_conv import masked_conv2d
from tritonops.ops.masks import masks_to_boxes, paste_masks
from tritonops.ops.matching import match_boxes, max_iou_assign
from tritonops.ops.multiscale import MultiScaleRoIAlign, multiscale_roi_align
from tritonops.ops.nearest import knn, stack_three_nn, three_nn
from tritonops.ops.nms import batched_nms, nms, nms_padded
from tritonops.ops.nms_match import nms_match
from tritonops.ops.overlap import box_iou, complete_box_iou, distance_box_iou, generalized_box_iou
from tritonops.ops.packed_masks import PackedMasks, pack_masks, unpack_masks
from tritonops.ops.probiou import probiou
from tritonops.ops.proposal import multi_proposal, proposal
from tritonops.ops.ps_roi import (
    PSRoIAlign,
    PSRoIPool,
    deformable_psroi_pooling,
    ps_roi_align,
    ps_roi_pool,
    psroi_pooling,
)
from tritonops.ops.quadrilaterals import box_iou_quadri, nms_quadri, points_in_polygons
from tritonops.ops.rle import decode_rle, encode_rle
from tritonops.ops.roi_align import RoIAlign, roi_align
from tritonops.ops.roi_align_rotated import roi_align_rotated
from tritonops.ops.roi_pool import RoIPool, roi_pool
from tritonops.ops.roiaware_pool import roiaware_pool3d
from tritonops.ops.roipoint_pool import roipoint_pool3d
from tritonops.ops.rotated import box_iou_rotated, diff_iou_rotated_2d, nms_rotated
from tritonops.ops.rotated_filter import active_rotated_filter
from tritonops.ops.rpn import rpn_proposals
from tritonops.ops.scatter import dynamic_scatter
from tritonops.ops.soft_nms import non_max_suppression_with_scores, soft_nms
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
from tritonops.ops.task_aligned import task_aligned_assign
from tritonops.ops.voxel_query import voxel_query
from tritonops.ops.voxelization import voxelization
from tritonops.patches._engine import Patch
from tritonops.patches.extensions import patch_extensions
from tritonops.patches.mmcv import patch_mmcv
from tritonops.patches.rfdetr import patch_rfdetr
from tritonops.patches.torchvision import patch_torchvision
from tritonops.patches.transformers import patch_transformers
from tritonops.patches.ultralytics import patch_ultralytics

if TYPE_CHECKING:
    from tritonops.diagnostics.benchmark.interactive import Benchmark, benchmark
    from tritonops.diagnostics.compare.comparison import Comparison, compare
    from tritonops.diagnostics.compare.edge_cases import compare_cases
    from tritonops.diagnostics.verify.verification import MismatchError, Verification, verify

__version__ = "0.1.0"

__all__ = [
    "Benchmark",
    "Comparison",
    "DeformConv2d",
    "MismatchError",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PackedMasks",
    "Patch",
    "RoIAlign",
    "RoIPool",
    "Verification",
    "active_rotated_filter",
    "backend",
    "ball_query",
    "batched_nms",
    "benchmark",
    "bev_pool",
    "box_area",
    "box_convert",
    "box_iou",
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_overlap_bev",
    "carafe",
    "carafe_naive",
    "check_boxes",
    "clip_boxes_to_image",
    "combined_non_max_suppression",
    "compare",
    "compare_cases",
    "compat",
    "complete_box_iou",
    "complete_box_iou_loss",
    "connected_components",
    "decode_rle",
    "deform_conv2d",
    "deform_roi_pool",
    "deform_sample",
    "deformable_psroi_pooling",
    "degenerate_boxes",
    "dense_box_loss",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "distance_box_iou",
    "distance_box_iou_loss",
    "dynamic_scatter",
    "encode_rle",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "gather_points",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "grouping_operation",
    "hungarian_match",
    "knn",
    "linear_sum_assignment",
    "marching_cubes",
    "mask_iou",
    "mask_nms",
    "masked_conv2d",
    "masks_to_boxes",
    "match_boxes",
    "max_iou_assign",
    "ms_deform_attn",
    "ms_deform_attn_from_offsets",
    "multi_proposal",
    "multiscale_roi_align",
    "nms",
    "nms3d",
    "nms3d_normal",
    "nms_match",
    "nms_padded",
    "nms_quadri",
    "nms_rotated",
    "non_max_suppression_with_scores",
    "pack_masks",
    "paste_masks",
    "patch_extensions",
    "patch_mmcv",
    "patch_rfdetr",
    "patch_torchvision",
    "patch_transformers",
    "patch_ultralytics",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "points_in_polygons",
    "probiou",
    "proposal",
    "ps_roi_align",
    "ps_roi_pool",
    "psroi_pooling",
    "remove_small_boxes",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "roiaware_pool3d",
    "roipoint_pool3d",
    "rotated_feature_align",
    "rpn_proposals",
    "sigmoid_focal_loss",
    "soft_nms",
    "stack_farthest_point_sample",
    "stack_three_interpolate",
    "stack_three_nn",
    "task_aligned_assign",
    "three_interpolate",
    "three_nn",
    "unpack_masks",
    "verify",
    "voxel_query",
    "voxelization",
]

# Training code has no use for the diagnostics, so they load on first use.
_DIAGNOSTICS = {
    "Benchmark": "benchmark.interactive",
    "benchmark": "benchmark.interactive",
    "Comparison": "compare.comparison",
    "compare": "compare.comparison",
    "compare_cases": "compare.edge_cases",
    "MismatchError": "verify.verification",
    "Verification": "verify.verification",
    "verify": "verify.verification",
}

if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _DIAGNOSTICS:
            raise AttributeError(f"module 'tritonops' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tritonops.diagnostics.{_DIAGNOSTICS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DIAGNOSTICS})


if os.environ.get("TRITONOPS_VERIFY"):
    importlib.import_module("tritonops.diagnostics.verify.verification").verify_from_environment()
