"""What is replaced in MMCV, MMEngine and the libraries built on them. Importing this makes those importable."""

import contextlib
import dataclasses
import importlib
import pkgutil

from tritonops.compat import mmcv as ours
from tritonops.patches._engine import Library, Part, twice_differentiable
from tritonops.patches._engine.parts import Function
from tritonops.patches.mmcv import _checkpoints, _habits, _mmdet3d, _mmrotate, _operators, _packages
from tritonops.patches.mmcv._companions import COMPANIONS, import_companions
from tritonops.patches.mmcv._extension import provide_extension
from tritonops.patches.mmcv._tracing import traceable

_NO_EXTENSION = provide_extension()
importlib.import_module("mmcv.ops")
_IMPORTED, _NOTES = import_companions()

_MEASUREMENTS = ("bbox_overlaps", "box_iou_rotated", "box_iou_quadri", "boxes_iou3d", "boxes_overlap_bev")
_NUMBERS = {"box_iou_rotated": 5, "box_iou_quadri": 8}
_ATTENTION = "ops.multi_scale_deform_attn"
_VOXELS = "mmdet3d.models.data_preprocessors.voxelize"


def _operator(name: str, function: Function, retries: bool = True) -> Part:
    """Without `retries`, a compiled MMCV doesn't get to misread what we refuse."""
    return Part(name, traceable(function), like=function, sole=bool(_NO_EXTENSION), retries=retries)


def _known_caller(name: str) -> Part:
    """It only wraps the method, and so suits any version that has one."""
    method = None
    with contextlib.suppress(ImportError, AttributeError):
        method = pkgutil.resolve_name(name)
    return Part(name, _habits.as_known_caller, like=method, takes_original=True, sole=True, optional=True)


def _function_part(name: str) -> Part:
    function = getattr(ours, name)
    if name == "batched_nms":  # MMCV's is Python over the others, and so can always take a call
        return Part("ops.batched_nms", _operators.batched_nms, like=function, applies=_operators.is_known_nms)
    if name == "modulated_deform_conv2d":
        return _operator(f"ops.{name}", _operators.modulated_deform_conv2d, retries=False)
    if name in ("knn", "three_nn"):
        return _operator(f"ops.{name}", getattr(_mmdet3d, name), retries=False)
    if name == "boxes_iou3d":
        part = _operator(f"ops.{name}", _operators.as_measurement(function))
        return dataclasses.replace(part, applies=_operators.needs_no_gradient)
    if name in ("diff_iou_rotated_2d", "diff_iou_rotated_3d"):  # MMCV's are torch code, with every derivative
        part = _operator(f"ops.{name}", function)
        return dataclasses.replace(part, replacement=twice_differentiable(part.replacement), takes_original=True)
    if name in ("roi_align", "roi_align_rotated"):
        function = getattr(_operators, name)
    if name in _NUMBERS:
        function = _operators.ignoring_scores(function, _NUMBERS[name])
    return _operator(f"ops.{name}", _operators.as_measurement(function) if name in _MEASUREMENTS else function)


def _mmdet_parts() -> tuple[Part, ...]:
    from tritonops.patches.mmcv import _mmdet

    extractor = "mmdet.models.roi_heads.SingleRoIExtractor"
    assigners = "mmdet.models.task_modules.assigners"
    by_matrix = f"{assigners}.MaxIoUAssigner.assign_wrt_overlaps"
    iou = f"{assigners}.BboxOverlaps2D.__call__", f"{assigners}.iou2d_calculator.bbox_overlaps"
    return (
        Part(
            f"{extractor}.forward",
            _mmdet.extract,
            {"409f8a0bb54d"},
            covers=(f"{extractor}.map_roi_levels", "ops.RoIAlign.forward"),
            applies=_mmdet.is_pyramid,
            sole=bool(_NO_EXTENSION),  # the original's branches on the data can't be exported
        ),
        Part(
            f"{assigners}.MaxIoUAssigner.assign",
            _mmdet.assign_by_iou,
            {"09ecf5506969"},
            covers=(by_matrix, *iou),
            applies=_mmdet.needs_no_matrix,
        ),
        Part(by_matrix, _mmdet.assign_by_matrix, {"79fa6e648069"}, applies=_mmdet.has_overlaps),
        Part(
            f"{assigners}.HungarianAssigner.assign",
            _mmdet.assign_by_cost,
            {"a9a1023ce9cf"},
            applies=_mmdet.has_pairs,
            retries=False,
        ),
        Part(
            "mmdet.models.losses.FocalLoss.forward",
            twice_differentiable(_mmdet.focal),
            {"9a747ef44a6a"},
            covers=("mmdet.models.losses.focal_loss.py_sigmoid_focal_loss",),
            applies=_mmdet.has_labels_off_cuda,
            takes_original=True,
        ),
        _known_caller("mmdet.models.necks.dyhead.DyDCNv2.forward"),
        _known_caller("mmdet.models.dense_heads.atss_vlfusion_head.Conv3x3Norm.forward"),
    )


_MMROTATE_PARTS = (
    Part(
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
    _operator(f"{_VOXELS}.voxelization", ours.voxelization),
    _operator(f"{_VOXELS}.dynamic_scatter_3d", _mmdet3d.dynamic_scatter),
)
PARTS = (
    *(_function_part(name) for name in ours.__all__ if name.islower()),
    _operator(f"{_ATTENTION}.MultiScaleDeformableAttnFunction.apply", ours.MultiScaleDeformableAttnFunction.apply),
    Part(
        f"{_ATTENTION}.multi_scale_deformable_attn_pytorch",
        twice_differentiable(_operators.attention),
        {"0bf542a11a83"},
        takes_original=True,
    ),
    Part(
        "ops.CARAFEPack.kernel_normalizer",
        ours.CARAFEPack.kernel_normalizer,
        {"ed71e691241a"},
        applies=_operators.has_no_masks,
    ),
    Part("ops.DeformRoIPoolPack.forward", _operators.pool_nothing, {"90ebe97ad07a"}, applies=_operators.has_no_rois),
    Part(
        "ops.ModulatedDeformRoIPoolPack.forward",
        _operators.pool_nothing,
        {"4ebbedb9de71"},
        applies=_operators.has_no_rois,
    ),
    Part(
        "mmengine.runner.CheckpointLoader.load_checkpoint",
        _checkpoints.load,
        {"04b6c44b9bc6"},
        takes_original=True,
        retries=False,
    ),
    *(
        Part(f"mmengine.utils.{finder.__name__}", finder, like=finder, applies=_packages.lacks_pkg_resources)
        for finder in (_packages.is_installed, _packages.get_installed_path)
    ),
    *(_mmdet_parts() if "mmdet" in _IMPORTED else ()),
    *(_MMROTATE_PARTS if "mmrotate" in _IMPORTED else ()),
    *(_MMDET3D_PARTS if "mmdet3d" in _IMPORTED else ()),
    *(_known_caller(f"mmdet3d.models.{name}") for name in _MMDET3D_CALLERS if "mmdet3d" in _IMPORTED),
)
LIBRARY = Library(
    "mmcv",
    PARTS,
    importers=("mmcv", "mmengine", *COMPANIONS),
    companions=("mmengine", *COMPANIONS),
    notes=tuple(filter(None, (_NO_EXTENSION, *_NOTES))),
)
