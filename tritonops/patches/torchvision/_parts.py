"""What is replaced in torchvision."""

import functools
from collections.abc import Callable
from typing import Any

import tritonops
from tritonops.patches._engine import Part, Seam, twice_differentiable
from tritonops.patches.torchvision import (
    _coder,
    _deform_conv,
    _detections,
    _matching,
    _models,
    _pooler,
    _probes,
    _retinanet,
    _roi_heads,
    _rpn,
    _sampling,
    _transform,
)

COMPILED = {
    "nms": "nms", "batched_nms": "nms", "roi_align": "roi", "roi_pool": "roi", "ps_roi_align": "roi",
    "ps_roi_pool": "roi", "deform_conv2d": "convolution",
}  # fmt: skip
PLAIN_TORCH = {
    **{f"{prefix}box_iou": "iou" for prefix in ("", "generalized_", "distance_", "complete_")},
    **{f"{prefix}_box_iou_loss": "box_loss" for prefix in ("generalized", "distance", "complete")},
    "sigmoid_focal_loss": "focal_loss",
}
FUNCTIONS = COMPILED | {"masks_to_boxes": "masks"} | PLAIN_TORCH
_PROBES = {"nms": _probes.nms, "iou": _probes.overlap, "box_loss": _probes.box_loss, "focal_loss": _probes.focal_loss}
_DETECTION = "models.detection."
_MATCHER = (f"{_DETECTION}_utils.Matcher.__call__", f"{_DETECTION}_utils.Matcher.set_low_quality_matches_")
_RPN, _HEADS = f"{_DETECTION}rpn.RegionProposalNetwork.", f"{_DETECTION}roi_heads."
_RETINANET, _TRANSFORM, _CODER = f"{_DETECTION}retinanet.", f"{_DETECTION}transform.", f"{_DETECTION}_utils.BoxCoder."
_SAMPLER = (f"{_DETECTION}_utils.BalancedPositiveNegativeSampler.__call__",)


def _function(name: str, kind: str) -> Part:
    ours = getattr(tritonops, name)
    if kind not in _PROBES:
        return Part(kind, f"ops.{name}", _deform_conv.deform_conv2d if name == "deform_conv2d" else ours, like=ours)
    seam = Seam(_PROBES[kind])
    if name in COMPILED:
        return Part(kind, f"ops.{name}", ours, seam=seam)
    # An RPN keeps `ops.boxes.box_iou` as an attribute, and pickle finds it again by that name.
    spares = ("ops.boxes",) if name == "box_iou" else ()
    applies = _has_usual_eps if name == "complete_box_iou_loss" else None
    replacement = twice_differentiable(ours)
    return Part(kind, f"ops.{name}", replacement, seam=seam, applies=applies, takes_original=True, spares=spares)


def _has_usual_eps(boxes1: Any, boxes2: Any, reduction: str = "none", eps: float = 1e-7) -> bool:
    """torchvision's complete loss uses another one in its aspect term alone, and ours in every term."""
    return eps == 1e-7


def _model(name: str, rest: Callable[..., Any]) -> Part:
    return Part(
        "boxes", f"{_DETECTION}{name}.forward", functools.partial(_models.forward, rest), applies=_models.trains,
        occasional=True, takes_original=True, retries=False,
    )  # fmt: skip


def _paste_masks(masks: Any, boxes: Any, img_shape: Any, padding: int = 1) -> Any:
    return tritonops.paste_masks(masks, boxes, img_shape, padding)


PARTS = (
    *(_function(name, kind) for name, kind in FUNCTIONS.items()),
    _model("generalized_rcnn.GeneralizedRCNN", _models.of_rcnn),
    _model("retinanet.RetinaNet", _models.of_retinanet),
    _model("fcos.FCOS", _models.of_fcos),
    Part(
        "transform",
        f"{_TRANSFORM}GeneralizedRCNNTransform.normalize",
        _transform.normalize,
        applies=_transform.has_plain_statistics,
    ),
    Part("transform", f"{_TRANSFORM}resize_boxes", _transform.resize_boxes, applies=_transform.are_float_boxes),
    Part(
        "transform",
        f"{_TRANSFORM}resize_keypoints",
        _transform.resize_keypoints,
        applies=_transform.are_float_keypoints,
    ),
    Part("boxes", f"{_CODER}encode_single", _coder.encode, applies=_coder.has_plain_weights),
    Part("boxes", f"{_CODER}decode_single", _coder.decode, applies=_coder.can_decode),
    Part(
        "roi",
        "ops.poolers.MultiScaleRoIAlign.forward",
        tritonops.MultiScaleRoIAlign.forward,
        covers=tuple(
            f"ops.poolers.{name}"
            for name in ("_multiscale_roi_align", "_setup_scales", "_infer_scale", "LevelMapper.__call__")
        ),
        applies=_pooler.has_standard_levels,
    ),
    Part(
        "proposals",
        f"{_RPN}forward",
        _rpn.forward,
        covers=(f"{_RPN}filter_proposals", f"{_RPN}_get_top_n_idx", f"{_CODER}decode_single"),
        includes=("nms",),
        applies=_rpn.is_standard,
    ),
    Part(
        "assigner",
        f"{_RPN}assign_targets_to_anchors",
        _rpn.label_anchors,
        seam=Seam(_probes.anchors),
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        "criterion",
        f"{_RPN}compute_loss",
        _rpn.loss,
        covers=_SAMPLER,
        applies=_sampling.has_standard_sampler,
        retries=False,
    ),
    Part(
        "criterion",
        f"{_HEADS}RoIHeads.forward",
        _roi_heads.forward,
        applies=_roi_heads.trains_on_objects,
        occasional=True,
        retries=False,
    ),
    Part(
        "criterion",
        f"{_HEADS}RoIHeads.subsample",
        _roi_heads.subsample,
        covers=_SAMPLER,
        applies=_sampling.has_standard_sampler,
        retries=False,
    ),
    Part("criterion", f"{_HEADS}fastrcnn_loss", _roi_heads.box_losses),
    Part(
        "assigner",
        f"{_HEADS}RoIHeads.assign_targets_to_proposals",
        _roi_heads.label_proposals,
        seam=Seam(_probes.proposals),
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        "assigner",
        f"{_RETINANET}RetinaNet.compute_loss",
        _retinanet.loss,
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        "criterion",
        f"{_RETINANET}RetinaNetClassificationHead.compute_loss",
        _retinanet.class_loss,
        covers=(f"{_RETINANET}_sum", f"{_RETINANET}sigmoid_focal_loss"),
        applies=_retinanet.has_a_label_per_box,
    ),
    Part(
        "criterion",
        f"{_RETINANET}RetinaNetRegressionHead.compute_loss",
        _retinanet.box_loss,
        covers=(
            f"{_RETINANET}_sum",
            f"{_RETINANET}_box_loss",
            *(f"{_DETECTION}_utils.{name}" for name in _retinanet.IOU_LOSSES.values()),
        ),
        applies=_retinanet.has_standard_box_loss,
    ),
    Part("nms", f"{_HEADS}RoIHeads.postprocess_detections", _detections.of_roi_heads),
    Part("nms", f"{_RETINANET}RetinaNet.postprocess_detections", _detections.of_retinanet),
    Part("nms", f"{_DETECTION}fcos.FCOS.postprocess_detections", _detections.of_fcos),
    Part("nms", f"{_DETECTION}ssd.SSD.postprocess_detections", _detections.of_ssd),
    Part(
        "masks",
        f"{_HEADS}paste_masks_in_image",
        _paste_masks,
        covers=tuple(_HEADS + name for name in ("paste_mask_in_image", "expand_masks", "expand_boxes")),
    ),
)
