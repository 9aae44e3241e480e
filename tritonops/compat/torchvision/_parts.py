"""What is replaced in torchvision. The fingerprints are those of 0.26 and 0.29."""

import functools
from typing import Any

import tritonops
from tritonops.compat._engine import Library, Part
from tritonops.compat.torchvision import _detections, _training
from tritonops.compat.torchvision._second_order import twice_differentiable

COMPILED = ("nms", "batched_nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
PLAIN_TORCH = (
    *("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"),
    *("sigmoid_focal_loss", "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"),
)
FUNCTIONS = (*COMPILED, "masks_to_boxes", *PLAIN_TORCH)
_DETECTION = "models.detection."
_MATCHER = (f"{_DETECTION}_utils.Matcher.__call__", f"{_DETECTION}_utils.Matcher.set_low_quality_matches_")
_RPN, _HEADS = f"{_DETECTION}rpn.RegionProposalNetwork.", f"{_DETECTION}roi_heads."


def _function(name: str) -> Part:
    ours = getattr(tritonops, name)
    if name not in PLAIN_TORCH:
        return Part(f"ops.{name}", ours, like=ours)
    # An RPN keeps `ops.boxes.box_iou` as an attribute, and pickle finds it again by that name.
    spares = ("ops.boxes",) if name == "box_iou" else ()
    replacement = functools.partial(twice_differentiable, ours)
    return Part(f"ops.{name}", replacement, like=ours, takes_original=True, spares=spares)


def _paste_masks(masks: Any, boxes: Any, img_shape: Any, padding: int = 1) -> Any:
    return tritonops.paste_masks(masks, boxes, img_shape, padding)


PARTS = (
    *map(_function, FUNCTIONS),
    Part(
        "ops.poolers.MultiScaleRoIAlign.forward",
        tritonops.MultiScaleRoIAlign.forward,
        {"bec6af3760d8"},
        covers=tuple(
            f"ops.poolers.{name}"
            for name in ("_multiscale_roi_align", "_setup_scales", "_infer_scale", "LevelMapper.__call__")
        ),
        applies=_training.has_standard_levels,
    ),
    Part(
        f"{_RPN}forward",
        _training.rpn_forward,
        {"4aba751e6a30"},
        covers=(f"{_RPN}filter_proposals", f"{_RPN}_get_top_n_idx", f"{_DETECTION}_utils.BoxCoder.decode_single"),
        applies=_training.is_standard_rpn,
    ),
    Part(
        f"{_RPN}assign_targets_to_anchors",
        _training.label_anchors,
        {"6b5ecdbc4249"},
        covers=_MATCHER,
        applies=_training.matches_by_iou,
    ),
    Part(
        f"{_HEADS}RoIHeads.assign_targets_to_proposals",
        _training.label_proposals,
        {"543eb1bcc4ab"},
        covers=_MATCHER,
        applies=_training.matches_by_iou,
    ),
    Part(
        f"{_DETECTION}retinanet.RetinaNet.compute_loss",
        _training.retinanet_loss,
        {"7fe6682b49c1"},
        covers=_MATCHER,
        applies=_training.matches_by_iou,
    ),
    Part(f"{_HEADS}RoIHeads.postprocess_detections", _detections.of_roi_heads, {"1e1e9b81c283"}),
    Part(f"{_DETECTION}retinanet.RetinaNet.postprocess_detections", _detections.of_retinanet, {"31696c405aab"}),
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
