"""Replacements for the methods of torchvision's detectors that make proposals and assign targets."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import _utils, anchor_utils, rpn
from torchvision.ops import boxes as box_ops
from torchvision.ops import poolers

from tritonops.ops.matching import match_boxes
from tritonops.ops.rpn import MAX_LEVELS, rpn_proposals

Targets = list[dict[str, Tensor]]


def is_standard_rpn(self: Any, *_: Any, **__: Any) -> bool:
    coder, generator = self.box_coder, self.anchor_generator
    return (
        type(generator) is anchor_utils.AnchorGenerator  # which gives every image the same anchors
        and len(generator.sizes) <= MAX_LEVELS
        and type(coder) is _utils.BoxCoder
        and (*coder.weights, coder.bbox_xform_clip) == (1, 1, 1, 1, math.log(1000 / 16))
    )


def has_standard_levels(self: Any, *_: Any, **__: Any) -> bool:
    mapper = self.map_levels
    if mapper is None:
        return True
    if type(mapper) is not poolers.LevelMapper or self.scales is None:
        return False
    ends = [round(-math.log2(scale)) for scale in (self.scales[0], self.scales[-1])]
    return [mapper.k_min, mapper.k_max, mapper.s0, mapper.lvl0] == [*ends, self.canonical_scale, self.canonical_level]


def matches_by_iou(self: Any, *_: Any, **__: Any) -> bool:
    similarity = getattr(self, "box_similarity", box_ops.box_iou)
    return type(self.proposal_matcher) is _utils.Matcher and similarity is box_ops.box_iou


def rpn_forward(
    self: Any, images: Any, features: dict[str, Tensor], targets: Targets | None = None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    if self.training and targets is None:
        raise ValueError("targets must be given in training")
    maps = list(features.values())
    head_outputs, anchors = self.head(maps), self.anchor_generator(images, maps)
    logits, deltas = rpn.concat_box_prediction_layers(*head_outputs)
    padded, _, counts = rpn_proposals(
        logits.view(len(anchors), -1),
        deltas.view(len(anchors), -1, 4),
        anchors[0],
        images.image_sizes,
        [math.prod(level.shape[1:]) for level in head_outputs[0]],
        self.pre_nms_top_n(),
        self.post_nms_top_n(),
        self.nms_thresh,
        self.score_thresh,
        self.min_size,
    )
    losses: dict[str, Tensor] = {}
    if self.training:
        labels, truths = self.assign_targets_to_anchors(anchors, targets)
        both = self.compute_loss(logits, deltas, labels, self.box_coder.encode(truths, anchors))
        losses["loss_objectness"], losses["loss_rpn_box_reg"] = both
    return [padded[image, :count] for image, count in enumerate(counts.tolist())], losses


def _match(self: Any, truths: Tensor, anchors: Tensor) -> Tensor:
    matcher = self.proposal_matcher
    thresholds = matcher.high_threshold, matcher.low_threshold
    return match_boxes(truths.reshape(-1, 4), anchors, *thresholds, matcher.allow_low_quality_matches)


def label_anchors(self: Any, anchors: list[Tensor], targets: Targets) -> tuple[list[Tensor], list[Tensor]]:
    """For each anchor 1 (object), 0 (background) or -1 (ignored), and the box that it should predict."""
    labels, boxes = [], []
    for image_anchors, target in zip(anchors, targets, strict=True):
        truths = target["boxes"]
        matches = _match(self, truths, image_anchors)
        labels.append((matches + 1).clamp(max=1).float())
        boxes.append(truths[matches.clamp(min=0)] if truths.numel() else torch.zeros_like(image_anchors).float())
    return labels, boxes


def label_proposals(
    self: Any, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """For each proposal the index of its ground truth, and that one's class, or 0 (background) or -1 (ignored)."""
    indices, labels = [], []
    for candidates, truths, classes in zip(proposals, gt_boxes, gt_labels, strict=True):
        matches = _match(self, truths, candidates)
        indices.append(matches.clamp(min=0))
        labels.append(
            torch.where(matches >= 0, classes[indices[-1]].long(), matches + 1) if truths.numel() else matches + 1
        )
    return indices, labels


def retinanet_loss(self: Any, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor]) -> Any:
    matches = [_match(self, target["boxes"], boxes) for target, boxes in zip(targets, anchors, strict=True)]
    return self.head.compute_loss(targets, head_outputs, anchors, matches)
