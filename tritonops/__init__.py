"""Object detection operators: a Triton kernel on GPUs, a NumPy reference elsewhere, and the same answer on both."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tritonops import compat
from tritonops._core.routing import backend
from tritonops.compat._engine import Patch
from tritonops.compat.mmcv._patch import patch_mmcv
from tritonops.compat.torchvision import patch_torchvision
from tritonops.compat.transformers import patch_transformers
from tritonops.compat.ultralytics import patch_ultralytics
from tritonops.ops.attention import ms_deform_attn
from tritonops.ops.boxes import (
    box_area,
    box_convert,
    check_boxes,
    clip_boxes_to_image,
    degenerate_boxes,
    remove_small_boxes,
)
from tritonops.ops.combined_nms import combined_non_max_suppression
from tritonops.ops.deform_conv import DeformConv2d, deform_conv2d
from tritonops.ops.dense_box import dense_box_loss
from tritonops.ops.hungarian import hungarian_match
from tritonops.ops.linear_assignment import linear_sum_assignment
from tritonops.ops.losses import (
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
    sigmoid_focal_loss,
)
from tritonops.ops.marching_cubes import marching_cubes
from tritonops.ops.masks import masks_to_boxes, paste_masks
from tritonops.ops.matching import match_boxes, max_iou_assign
from tritonops.ops.multiscale import MultiScaleRoIAlign, multiscale_roi_align
from tritonops.ops.nms import batched_nms, nms, nms_padded
from tritonops.ops.overlap import box_iou, complete_box_iou, distance_box_iou, generalized_box_iou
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
from tritonops.ops.roi_align import RoIAlign, roi_align
from tritonops.ops.roi_pool import RoIPool, roi_pool
from tritonops.ops.rpn import rpn_proposals
from tritonops.ops.soft_nms import non_max_suppression_with_scores
from tritonops.ops.task_aligned import task_aligned_assign

if TYPE_CHECKING:
    from tritonops.diagnostics.benchmark.interactive import Benchmark, benchmark
    from tritonops.diagnostics.comparison import Comparison, compare
    from tritonops.diagnostics.edge_cases import compare_cases
    from tritonops.diagnostics.verification import MismatchError, Verification, verify

__version__ = "0.1.0"

__all__ = [
    "Benchmark",
    "Comparison",
    "DeformConv2d",
    "MismatchError",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "Patch",
    "RoIAlign",
    "RoIPool",
    "Verification",
    "backend",
    "batched_nms",
    "benchmark",
    "box_area",
    "box_convert",
    "box_iou",
    "check_boxes",
    "clip_boxes_to_image",
    "combined_non_max_suppression",
    "compare",
    "compare_cases",
    "compat",
    "complete_box_iou",
    "complete_box_iou_loss",
    "deform_conv2d",
    "deformable_psroi_pooling",
    "degenerate_boxes",
    "dense_box_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "hungarian_match",
    "linear_sum_assignment",
    "marching_cubes",
    "masks_to_boxes",
    "match_boxes",
    "max_iou_assign",
    "ms_deform_attn",
    "multi_proposal",
    "multiscale_roi_align",
    "nms",
    "nms_padded",
    "non_max_suppression_with_scores",
    "paste_masks",
    "patch_mmcv",
    "patch_torchvision",
    "patch_transformers",
    "patch_ultralytics",
    "probiou",
    "proposal",
    "ps_roi_align",
    "ps_roi_pool",
    "psroi_pooling",
    "remove_small_boxes",
    "roi_align",
    "roi_pool",
    "rpn_proposals",
    "sigmoid_focal_loss",
    "task_aligned_assign",
    "verify",
]

# Training code has no use for the diagnostics, so they load on first use.
_DIAGNOSTICS = {
    "Benchmark": "benchmark.interactive",
    "benchmark": "benchmark.interactive",
    "Comparison": "comparison",
    "compare": "comparison",
    "compare_cases": "edge_cases",
    "MismatchError": "verification",
    "Verification": "verification",
    "verify": "verification",
}

if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _DIAGNOSTICS:
            raise AttributeError(f"module 'tritonops' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tritonops.diagnostics.{_DIAGNOSTICS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DIAGNOSTICS})


if os.environ.get("TRITONOPS_VERIFY"):
    importlib.import_module("tritonops.diagnostics.verification").verify_from_environment()
