"""What is replaced in torchvision. The fingerprints are those of 0.26 and 0.29."""

import functools
from collections.abc import Callable
from typing import Any

import tritonops
from tritonops.patches._engine import Library, Part, twice_differentiable
from tritonops.patches.torchvision import (
    _coder,
    _deform_conv,
    _detections,
    _matching,
    _models,
    _pooler,
    _retinanet,
    _roi_heads,
    _rpn,
    _sampling,
    _transform,
)

COMPILED = ("nms", "batched_nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
PLAIN_TORCH = (
    *("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"),
    *("sigmoid_focal_loss", "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"),
)
FUNCTIONS = (*COMPILED, "masks_to_boxes", *PLAIN_TORCH)
_DETECTION = "models.detection."
_MATCHER = (f"{_DETECTION}_utils.Matcher.__call__", f"{_DETECTION}_utils.Matcher.set_low_quality_matches_")
_RPN, _HEADS = f"{_DETECTION}rpn.RegionProposalNetwork.", f"{_DETECTION}roi_heads."
_RETINANET, _TRANSFORM, _CODER = f"{_DETECTION}retinanet.", f"{_DETECTION}transform.", f"{_DETECTION}_utils.BoxCoder."
_SAMPLER = (f"{_DETECTION}_utils.BalancedPositiveNegativeSampler.__call__",)


def _function(name: str) -> Part:
    ours = getattr(tritonops, name)
    if name not in PLAIN_TORCH:
        return Part(f"ops.{name}", _deform_conv.deform_conv2d if name == "deform_conv2d" else ours, like=ours)
    # An RPN keeps `ops.boxes.box_iou` as an attribute, and pickle finds it again by that name.
    spares = ("ops.boxes",) if name == "box_iou" else ()
    replacement = twice_differentiable(ours)
    return Part(f"ops.{name}", replacement, like=ours, takes_original=True, spares=spares)


def _model(name: str, rest: Callable[..., Any], known: set[str]) -> Part:
    name = f"{_DETECTION}{name}.forward"
    replacement = functools.partial(_models.forward, rest)
    return Part(name, replacement, known, applies=_models.trains, takes_original=True, retries=False)


def _paste_masks(masks: Any, boxes: Any, img_shape: Any, padding: int = 1) -> Any:
    return tritonops.paste_masks(masks, boxes, img_shape, padding)


PARTS = (
    *map(_function, FUNCTIONS),
    _model("generalized_rcnn.GeneralizedRCNN", _models.of_rcnn, {"5057d2bc8cd2"}),
    _model("retinanet.RetinaNet", _models.of_retinanet, {"94b518b3651e"}),
    _model("fcos.FCOS", _models.of_fcos, {"0ab1884810f2"}),
    Part(
        f"{_TRANSFORM}GeneralizedRCNNTransform.normalize",
        _transform.normalize,
        {"a4bdf1526156"},
        applies=_transform.has_plain_statistics,
    ),
    Part(f"{_TRANSFORM}resize_boxes", _transform.resize_boxes, {"2a8ebc96ecd6"}, applies=_transform.are_float_boxes),
    Part(
        f"{_TRANSFORM}resize_keypoints",
        _transform.resize_keypoints,
        {"b3f1cb64cf54"},
        applies=_transform.are_float_keypoints,
    ),
    Part(f"{_CODER}encode_single", _coder.encode, {"eb587ee8124e"}, applies=_coder.has_plain_weights),
    Part(f"{_CODER}decode_single", _coder.decode, {"22d8a57d243f"}, applies=_coder.can_decode),
    Part(
        "ops.poolers.MultiScaleRoIAlign.forward",
        tritonops.MultiScaleRoIAlign.forward,
        {"bec6af3760d8"},
        covers=tuple(
            f"ops.poolers.{name}"
            for name in ("_multiscale_roi_align", "_setup_scales", "_infer_scale", "LevelMapper.__call__")
        ),
        applies=_pooler.has_standard_levels,
    ),
    Part(
        f"{_RPN}forward",
        _rpn.forward,
        {"4aba751e6a30"},
        covers=(f"{_RPN}filter_proposals", f"{_RPN}_get_top_n_idx", f"{_CODER}decode_single"),
        applies=_rpn.is_standard,
    ),
    Part(
        f"{_RPN}assign_targets_to_anchors",
        _rpn.label_anchors,
        {"6b5ecdbc4249"},
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        f"{_RPN}compute_loss",
        _rpn.loss,
        {"173d2a862f7b"},
        covers=_SAMPLER,
        applies=_sampling.has_standard_sampler,
        retries=False,
    ),
    Part(
        f"{_HEADS}RoIHeads.forward",
        _roi_heads.forward,
        {"b4d9d4853817"},
        applies=_roi_heads.trains_on_objects,
        retries=False,
    ),
    Part(
        f"{_HEADS}RoIHeads.subsample",
        _roi_heads.subsample,
        {"48633a48ea1e"},
        covers=_SAMPLER,
        applies=_sampling.has_standard_sampler,
        retries=False,
    ),
    Part(f"{_HEADS}fastrcnn_loss", _roi_heads.box_losses, {"0e109db8fa88"}),
    Part(
        f"{_HEADS}RoIHeads.assign_targets_to_proposals",
        _roi_heads.label_proposals,
        {"543eb1bcc4ab"},
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        f"{_RETINANET}RetinaNet.compute_loss",
        _retinanet.loss,
        {"7fe6682b49c1"},
        covers=_MATCHER,
        applies=_matching.matches_by_iou,
    ),
    Part(
        f"{_RETINANET}RetinaNetClassificationHead.compute_loss",
        _retinanet.class_loss,
        {"eeb2c894a94a"},
        covers=(f"{_RETINANET}_sum", f"{_RETINANET}sigmoid_focal_loss"),
        applies=_retinanet.has_a_label_per_box,
    ),
    Part(
        f"{_RETINANET}RetinaNetRegressionHead.compute_loss",
        _retinanet.box_loss,
        {"365494fc7e41"},
        covers=(
            f"{_RETINANET}_sum",
            f"{_RETINANET}_box_loss",
            *(f"{_DETECTION}_utils.{name}" for name in _retinanet.IOU_LOSSES.values()),
        ),
        applies=_retinanet.has_standard_box_loss,
    ),
    Part(f"{_HEADS}RoIHeads.postprocess_detections", _detections.of_roi_heads, {"1e1e9b81c283"}),
    Part(f"{_RETINANET}RetinaNet.postprocess_detections", _detections.of_retinanet, {"31696c405aab"}),
    Part(f"{_DETECTION}fcos.FCOS.postprocess_detections", _detections.of_fcos, {"12105e88524a"}),
    Part(f"{_DETECTION}ssd.SSD.postprocess_detections", _detections.of_ssd, {"48c0aaf7fce9"}),
    Part(
        f"{_HEADS}paste_masks_in_image",
        _paste_masks,
        {"acf878ef01e8"},
        covers=tuple(_HEADS + name for name in ("paste_mask_in_image", "expand_masks", "expand_boxes")),
    ),
)
LIBRARY = Library("torchvision", PARTS, importers=("torchvision.ops", "torchvision.models"))
