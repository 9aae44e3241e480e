"""Replacements for the methods of `RegionProposalNetwork`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import _utils, anchor_utils, rpn

from tritonops._core.dtypes import compute_dtype
from tritonops.ops._unpadded import unpadded
from tritonops.ops.rpn import MAX_LEVELS, rpn_proposals
from tritonops.patches._upload import upload
from tritonops.patches.torchvision._matching import Targets, match
from tritonops.patches.torchvision._sampling import sample


def is_standard(self: Any, *_: Any, **__: Any) -> bool:
    coder, generator = self.box_coder, self.anchor_generator
    return (
        type(generator) is anchor_utils.AnchorGenerator  # which gives every image the same anchors
        and len(generator.sizes) <= MAX_LEVELS
        and type(coder) is _utils.BoxCoder
        and (*coder.weights, coder.bbox_xform_clip) == (1, 1, 1, 1, math.log(1000 / 16))
    )


def forward(
    self: Any, images: Any, features: dict[str, Tensor], targets: Targets | None = None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    if self.training and targets is None:
        raise ValueError("targets must be given in training")
    maps = list(features.values())
    head_outputs, anchors = self.head(maps), self.anchor_generator(images, maps)
    logits, deltas = rpn.concat_box_prediction_layers(*head_outputs)
    padded, _, counts = rpn_proposals(
        _capped(logits).view(len(anchors), -1),
        _capped(deltas).view(len(anchors), -1, 4),
        anchors[0],
        upload(images.image_sizes, compute_dtype(logits, deltas, anchors[0]), logits.device),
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
    return unpadded(padded, counts.tolist()), losses


def _capped(predicted: Tensor) -> Tensor:
    """`rpn_proposals` drops an anchor with an infinity, as half precision can give, where torchvision proposes it."""
    largest = torch.finfo(predicted.dtype).max
    return predicted.detach().clamp(-largest, largest)


def label_anchors(self: Any, anchors: list[Tensor], targets: Targets) -> tuple[list[Tensor], list[Tensor]]:
    """For each anchor 1 (object), 0 (background) or -1 (ignored), and the box that it should predict."""
    labels, boxes = [], []
    for image_anchors, target in zip(anchors, targets, strict=True):
        truths = target["boxes"]
        matches = match(self.proposal_matcher, truths, image_anchors)
        labels.append((matches + 1).clamp(max=1).float())
        boxes.append(truths[matches.clamp(min=0)] if truths.numel() else torch.zeros_like(image_anchors).float())
    return labels, boxes


def loss(
    self: Any, objectness: Tensor, pred_bbox_deltas: Tensor, labels: list[Tensor], regression_targets: list[Tensor]
) -> tuple[Tensor, Tensor]:
    wanted = torch.cat(labels)
    rows, objects, _ = sample(self.fg_bg_sampler, wanted, [image.shape[0] for image in labels])
    deltas, wanted_deltas = pred_bbox_deltas[objects], torch.cat(regression_targets)[objects]
    return (
        functional.binary_cross_entropy_with_logits(objectness.flatten()[rows], wanted[rows]),
        functional.smooth_l1_loss(deltas, wanted_deltas, reduction="sum", beta=1 / 9) / rows.shape[0],
    )
