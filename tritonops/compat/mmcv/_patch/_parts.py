"""What is replaced in MMCV, MMEngine and the libraries built on them. Importing this makes those importable."""

import importlib

from tritonops.compat import mmcv as ours
from tritonops.compat._engine import Library, Part, twice_differentiable
from tritonops.compat._engine.parts import Function
from tritonops.compat.mmcv._patch import _checkpoints, _mmdet3d, _mmrotate, _operators, _packages
from tritonops.compat.mmcv._patch._companions import COMPANIONS, import_companions
from tritonops.compat.mmcv._patch._extension import provide_extension

_NO_EXTENSION = provide_extension()
importlib.import_module("mmcv.ops")
_IMPORTED, _NOTES = import_companions()

_MEASUREMENTS = ("bbox_overlaps", "box_iou_rotated", "box_iou_quadri", "boxes_iou3d", "boxes_overlap_bev")
_NUMBERS = {"box_iou_rotated": 5, "box_iou_quadri": 8}
_ATTENTION = "ops.multi_scale_deform_attn"
_VOXELS = "mmdet3d.models.data_preprocessors.voxelize"


def _operator(name: str, function: Function) -> Part:
    return Part(name, function, like=function, sole=bool(_NO_EXTENSION))


def _function_part(name: str) -> Part:
    function = getattr(ours, name)
    if name == "batched_nms":  # MMCV's is Python over the others, and so can always take a call
        return Part("ops.batched_nms", _operators.batched_nms, like=function, applies=_operators.is_known_nms)
    if name == "modulated_deform_conv2d":
        function = _operators.modulated_deform_conv2d
    if name in ("knn", "three_nn"):
        function = getattr(_mmdet3d, name)
    if name in _NUMBERS:
        function = _operators.ignoring_scores(function, _NUMBERS[name])
    return _operator(f"ops.{name}", _operators.as_measurement(function) if name in _MEASUREMENTS else function)


def _mmdet_parts() -> tuple[Part, ...]:
    from tritonops.compat.mmcv._patch import _mmdet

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
    )


_MMROTATE_PARTS = (
    Part(
        "mmrotate.evaluation.functional.mean_ap.get_context",
        _mmrotate.get_context,
        like=_mmrotate.get_context,
        applies=_mmrotate.spawns,
    ),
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
)
LIBRARY = Library(
    "mmcv",
    PARTS,
    importers=("mmcv", "mmengine", *COMPANIONS),
    companions=("mmengine", *COMPANIONS),
    notes=tuple(filter(None, (_NO_EXTENSION, *_NOTES))),
)
