"""Replacements for RetinaNet's losses: the whole batch at once, with one sync."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import _utils, retinanet

from tritonops.patches._engine import is_stock
from tritonops.patches._upload import upload
from tritonops.patches.torchvision._matching import Targets, match

Outputs = dict[str, Tensor]
IOU_LOSSES = {"giou": "generalized_box_iou_loss", "diou": "distance_box_iou_loss", "ciou": "complete_box_iou_loss"}
_SURELY_NOT = -1e4  # a logit that float16 holds, whose loss and gradient as background are exactly 0


def loss(self: Any, targets: Targets, head_outputs: Outputs, anchors: list[Tensor]) -> Any:
    matches = [
        match(self.proposal_matcher, target["boxes"], boxes) for target, boxes in zip(targets, anchors, strict=True)
    ]
    return self.head.compute_loss(targets, head_outputs, anchors, matches)


def has_a_label_per_box(self: Any, targets: Targets, head_outputs: Outputs, matched_idxs: list[Tensor]) -> bool:
    """Without that, a match could reach the next image's labels."""
    return len(targets) == len(matched_idxs) == head_outputs["cls_logits"].shape[0] and all(
        "boxes" in target
        and target["labels"].shape == target["boxes"].shape[:1]
        and target["labels"].dtype in (torch.int32, torch.int64)
        for target in targets
    )


def class_loss(self: Any, targets: Targets, head_outputs: Outputs, matched_idxs: list[Tensor]) -> Tensor:
    logits, matches = head_outputs["cls_logits"], torch.stack(matched_idxs)
    is_object, labels = matches >= 0, [target["labels"] for target in targets]
    # Background reads a label from past the end, which exists even in a batch without objects.
    rows = (matches + _first_rows(labels, logits.device)[:, None]).where(is_object, -1)
    classes = functional.pad(torch.cat(labels), (0, 1))[rows].flatten()
    wanted = logits.new_zeros(classes.shape[0], logits.shape[2])
    wanted[torch.arange(classes.shape[0], device=logits.device), classes] = is_object.flatten().to(logits.dtype)
    logits = logits.masked_fill((matches == self.BETWEEN_THRESHOLDS)[..., None], _SURELY_NOT)
    # A sum for each image, since losses that aren't summed would take as much memory again as the logits.
    pairs = zip(logits.unbind(), wanted.view_as(logits).unbind(), strict=True)
    sums = torch.stack([retinanet.sigmoid_focal_loss(*pair, reduction="sum") for pair in pairs])
    return (sums / is_object.sum(1).clamp(min=1)).mean()


def has_standard_box_loss(
    self: Any, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: list[Tensor]
) -> bool:
    return (
        self._loss_type in ("l1", "smooth_l1", *IOU_LOSSES)
        and is_stock(self.box_coder, _utils.BoxCoder, "encode_single", "decode_single")
        and len(targets) == len(anchors) == len(matched_idxs) == head_outputs["bbox_regression"].shape[0]
    )


def box_loss(
    self: Any, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: list[Tensor]
) -> Tensor:
    matches, boxes = torch.stack(matched_idxs), [target["boxes"] for target in targets]
    is_object = matches >= 0
    # The one sync. Few anchors are objects, so it saves coding all the others.
    images, places = is_object.nonzero(as_tuple=True)
    truths = torch.cat(boxes)[matches[images, places] + _first_rows(boxes, matches.device)[images]]
    deltas, chosen = head_outputs["bbox_regression"][images, places], torch.stack(anchors)[images, places]
    if self._loss_type in IOU_LOSSES:
        measure = getattr(_utils, IOU_LOSSES[self._loss_type])
        losses = measure(self.box_coder.decode_single(deltas, chosen), truths, reduction="none")
    else:
        measure = functional.l1_loss if self._loss_type == "l1" else functional.smooth_l1_loss
        losses = measure(deltas, self.box_coder.encode_single(truths, chosen), reduction="none").sum(1)
    return (losses / is_object.sum(1)[images]).sum() / len(targets)


def _first_rows(parts: list[Tensor], device: torch.device) -> Tensor:
    """Where each starts in their concatenation."""
    return upload([0, *itertools.accumulate(part.shape[0] for part in parts[:-1])], torch.int64, device)
