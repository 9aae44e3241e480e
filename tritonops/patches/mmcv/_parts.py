"""What is replaced in MMCV, MMEngine and the libraries built on them."""

import dataclasses
from typing import Any

from tritonops.compat import mmcv as ours
from tritonops.ops.roipoint_pool import roipoint_pool3d
from tritonops.patches._engine import Part, Seam, twice_differentiable
from tritonops.patches._engine.parts import Function
from tritonops.patches._probes import attention
from tritonops.patches.mmcv import _attention, _habits, _mmdet3d, _mmrotate, _operators, _packages, _probes
from tritonops.patches.mmcv._extension import is_stand_in
from tritonops.patches.mmcv._tracing import traceable

_FUNCTIONS = {
    "nms": "batched_nms nms nms3d nms3d_normal nms_match nms_quadri nms_rotated soft_nms",
    "iou": (
        "bbox_overlaps box_iou_quadri box_iou_rotated boxes_iou3d boxes_overlap_bev diff_iou_rotated_2d "
        "diff_iou_rotated_3d"
    ),
    "roi": "deform_roi_pool roi_align roi_align_rotated roi_pool rotated_feature_align",
    "convolution": "active_rotated_filter carafe carafe_naive deform_conv2d masked_conv2d modulated_deform_conv2d",
    "focal_loss": "sigmoid_focal_loss",
    "points": (
        "ball_query dynamic_scatter furthest_point_sample furthest_point_sample_with_dist gather_points "
        "grouping_operation knn points_in_boxes_all points_in_boxes_cpu points_in_boxes_part points_in_polygons "
        "three_interpolate three_nn voxelization"
    ),
}
_KINDS = {name: kind for kind, names in _FUNCTIONS.items() for name in names.split()}
_MEASUREMENTS = ("bbox_overlaps", "box_iou_rotated", "box_iou_quadri", "boxes_iou3d", "boxes_overlap_bev")
_NUMBERS = {"box_iou_rotated": 5, "box_iou_quadri": 8}
_ATTENTION = "ops.multi_scale_deform_attn"
_VOXELS = "mmdet3d.models.data_preprocessors.voxelize"


def _operator(kind: str, name: str, function: Function, retries: bool = True) -> Part:
    """Without `retries`, a compiled MMCV doesn't get to misread what we refuse."""
    return Part(kind, name, traceable(function), like=function, sole=is_stand_in(), retries=retries)


def _known_caller(name: str) -> Part:
    return Part(None, name, _habits.as_known_caller, wraps=True, takes_original=True, sole=True, optional=True)


def _function_part(name: str) -> Part:
    function, kind = getattr(ours, name), _KINDS[name]
    if name == "batched_nms":  # MMCV's is Python over the others, and so can always take a call
        seam = Seam(_probes.batched_nms)
        return Part(kind, "ops.batched_nms", _operators.batched_nms, seam=seam, applies=_operators.is_known_nms)
    if name == "modulated_deform_conv2d":
        return _operator(kind, f"ops.{name}", _operators.modulated_deform_conv2d, retries=False)
    if name in ("knn", "three_nn"):
        return _operator(kind, f"ops.{name}", getattr(_mmdet3d, name), retries=False)
    if name == "boxes_iou3d":
        part = _operator(kind, f"ops.{name}", _operators.as_measurement(function))
        return dataclasses.replace(part, applies=_operators.needs_no_gradient)
    if name in ("diff_iou_rotated_2d", "diff_iou_rotated_3d"):  # MMCV's are torch code, with every derivative
        part = _operator(kind, f"ops.{name}", function)
        return dataclasses.replace(part, replacement=twice_differentiable(part.replacement), takes_original=True)
    if name in ("roi_align", "roi_align_rotated"):
        function = getattr(_operators, name)
    if name in _NUMBERS:
        function = _operators.ignoring_scores(function, _NUMBERS[name])
    return _operator(kind, f"ops.{name}", _operators.as_measurement(function) if name in _MEASUREMENTS else function)


def _mmdet_parts() -> tuple[Part, ...]:
    from tritonops.patches.mmcv import _mmdet

    extractor = "mmdet.models.roi_heads.SingleRoIExtractor"
    assigners = "mmdet.models.task_modules.assigners"
    by_matrix = f"{assigners}.MaxIoUAssigner.assign_wrt_overlaps"
    iou = f"{assigners}.BboxOverlaps2D.__call__", f"{assigners}.iou2d_calculator.bbox_overlaps"
    of_instances: dict[str, Any] = {"determined": _probes.of_assignment, "changing": _probes.changing_instances}
    return (
        Part(
            "roi",
            f"{extractor}.forward",
            _mmdet.extract,
            covers=(f"{extractor}.map_roi_levels", "ops.RoIAlign.forward"),
            applies=_mmdet.is_pyramid,
            sole=is_stand_in(),  # the original's branches on the data can't be exported
        ),
        Part(
            "assigner",
            f"{assigners}.MaxIoUAssigner.assign",
            _mmdet.assign_by_iou,
            covers=(by_matrix, *iou),
            seam=Seam(_probes.by_iou, **of_instances),
            applies=_mmdet.needs_no_matrix,
        ),
        Part("assigner", by_matrix, _mmdet.assign_by_matrix, applies=_mmdet.has_overlaps),
        Part(
            "assigner",
            f"{assigners}.HungarianAssigner.assign",
            _mmdet.assign_by_cost,
            seam=Seam(_probes.by_cost, **of_instances),
            applies=_mmdet.has_pairs,
            retries=False,
        ),
        Part(
            "focal_loss",
            "mmdet.models.losses.FocalLoss.forward",
            twice_differentiable(_mmdet.focal),
            covers=("mmdet.models.losses.focal_loss.py_sigmoid_focal_loss",),
            applies=_mmdet.has_labels_off_cuda,
            takes_original=True,
        ),
        _known_caller("mmdet.models.necks.dyhead.DyDCNv2.forward"),
        _known_caller("mmdet.models.dense_heads.atss_vlfusion_head.Conv3x3Norm.forward"),
    )


def _checkpoint_parts() -> tuple[Part, ...]:
    from tritonops.patches.mmcv import _checkpoints

    name = "mmengine.runner.CheckpointLoader.load_checkpoint"
    return (Part(None, name, _checkpoints.load, takes_original=True, retries=False),)


_MMROTATE_PARTS = (
    Part(
        None,
        "mmrotate.evaluation.functional.mean_ap.get_context",
        _mmrotate.get_context,
        like=_mmrotate.get_context,
        applies=_mmrotate.spawns,
    ),
)
_MMDET3D_CALLERS = (
    "layers.dgcnn_modules.dgcnn_gf_module.BaseDGCNNGFModule.forward",
    "middle_encoders.SparseEncoderSASSD.make_auxiliary_points",
    "dense_heads.ImVoxelHead._loss_by_feat_single",
    "dense_heads.FCAF3DHead._loss_by_feat_single",
)
_MMDET3D_PARTS = (
    _operator("points", f"{_VOXELS}.voxelization", ours.voxelization),
    _operator("points", f"{_VOXELS}.dynamic_scatter_3d", _mmdet3d.dynamic_scatter),
)
PARTS = (
    *(_function_part(name) for name in ours.__all__ if name.islower()),
    _operator("points", "ops.roipoint_pool3d.RoIPointPool3dFunction.apply", roipoint_pool3d),
    _operator("points", "ops.roiaware_pool3d.RoIAwarePool3dFunction.apply", _operators.roiaware_pool3d),
    _operator(
        "attention", f"{_ATTENTION}.MultiScaleDeformableAttnFunction.apply", ours.MultiScaleDeformableAttnFunction.apply
    ),
    Part(
        "attention",
        f"{_ATTENTION}.multi_scale_deformable_attn_pytorch",
        twice_differentiable(_operators.attention),
        seam=Seam(attention),
        takes_original=True,
    ),
    Part(
        "attention",
        f"{_ATTENTION}.MultiScaleDeformableAttention.forward",
        _attention.forward,
        covers=(f"{_ATTENTION}.multi_scale_deformable_attn_pytorch",),
        applies=_attention.applies,
    ),
    Part(
        None,
        "ops.CARAFEPack.kernel_normalizer",
        ours.CARAFEPack.kernel_normalizer,
        applies=_operators.has_no_masks,
    ),
    Part(None, "ops.DeformRoIPoolPack.forward", _operators.pool_nothing, applies=_operators.has_no_rois),
    Part(
        None,
        "ops.ModulatedDeformRoIPoolPack.forward",
        _operators.pool_nothing,
        applies=_operators.has_no_rois,
    ),
    *(
        Part(None, f"mmengine.utils.{finder.__name__}", finder, like=finder, applies=_packages.lacks_pkg_resources)
        for finder in (_packages.is_installed, _packages.get_installed_path)
    ),
    *_MMROTATE_PARTS,
    *_MMDET3D_PARTS,
    *(_known_caller(f"mmdet3d.models.{name}") for name in _MMDET3D_CALLERS),
)
# Their replacements import the module that they are listed under.
LATE_PARTS = {"mmengine.runner": _checkpoint_parts, "mmdet.models": _mmdet_parts}
