"""Replacements for what `RoIHeads` does in training."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import roi_heads

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches._engine import is_stock
from tritonops.patches.torchvision._matching import Targets, match
from tritonops.patches.torchvision._sampling import Flagged, sample


def label_proposals(
    self: Any, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """For each proposal the index of its ground truth, and that one's class, or 0 (background) or -1 (ignored)."""
    indices, labels = [], []
    for candidates, truths, classes in zip(proposals, gt_boxes, gt_labels, strict=True):
        matches = match(self.proposal_matcher, truths, candidates)
        indices.append(matches.clamp(min=0))
        labels.append(
            torch.where(matches >= 0, classes[indices[-1]].long(), matches + 1) if truths.numel() else matches + 1
        )
    return indices, labels


@hidden_from_dynamo
def subsample(self: Any, labels: list[Tensor]) -> list[Tensor]:
    lengths = [image.shape[0] for image in labels]
    rows, _, counts = sample(self.fg_bg_sampler, torch.cat(labels), lengths)
    chosen = rows.sort().values.split(counts)
    return [image - start for image, start in zip(chosen, itertools.accumulate([0, *lengths]), strict=False)]


def box_losses(
    class_logits: Tensor, box_regression: Tensor, labels: list[Tensor], regression_targets: list[Tensor]
) -> tuple[Tensor, Tensor]:
    classes = torch.cat(labels)
    class_loss, is_object = functional.cross_entropy(class_logits, classes), classes[:, None] > 0
    columns = 4 * classes.clamp(min=0)[:, None] + torch.arange(4, device=classes.device)
    # Background is zeroed before the loss, not after: its targets needn't be finite.
    deltas = box_regression.flatten(1).gather(1, columns).where(is_object, 0)
    wanted = torch.cat(regression_targets).where(is_object, 0)
    return class_loss, functional.smooth_l1_loss(deltas, wanted, reduction="sum", beta=1 / 9) / classes.shape[0]


def trains_on_objects(self: Any, features: Any, proposals: Any, image_shapes: Any, targets: Any = None) -> bool:
    """Whether there are masks or keypoints to learn. Targets of a wrong type are left for torchvision to refuse."""
    if not self.training or targets is None or not (self.has_mask() or self.has_keypoint()):
        return False
    if not is_stock(self, roi_heads.RoIHeads, "has_keypoint"):  # torchvision's `forward` only half follows it
        return False
    return all(
        target["boxes"].dtype in (torch.float16, torch.float32, torch.float64)
        and target["labels"].dtype == torch.int64
        and (not self.has_keypoint() or target["keypoints"].dtype == torch.float32)
        for target in targets
    )


def forward(
    self: Any, features: dict[str, Tensor], proposals: list[Tensor], image_shapes: Any, targets: Targets
) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
    proposals, truths, labels, wanted_deltas = self.select_training_samples(proposals, targets)
    # This syncs, so it comes while the device's queue is still short.
    objects, object_truths = _of_objects(labels, proposals, truths)
    predictions = self.box_predictor(self.box_head(self.box_roi_pool(features, proposals, image_shapes)))
    class_loss, box_loss = roi_heads.fastrcnn_loss(*predictions, labels, wanted_deltas)
    losses = {"loss_classifier": class_loss, "loss_box_reg": box_loss}
    if self.has_mask():
        logits = self.mask_predictor(self.mask_head(self.mask_roi_pool(features, objects, image_shapes)))
        masks, classes = ([target[key] for target in targets] for key in ("masks", "labels"))
        losses["loss_mask"] = roi_heads.maskrcnn_loss(logits, objects, masks, classes, object_truths)
    if self.has_keypoint():
        logits = self.keypoint_predictor(self.keypoint_head(self.keypoint_roi_pool(features, objects, image_shapes)))
        keypoints = [target["keypoints"] for target in targets]
        losses["loss_keypoint"] = roi_heads.keypointrcnn_loss(logits, objects, keypoints, object_truths)
    return [], losses


@hidden_from_dynamo
def _of_objects(labels: list[Tensor], *parts: list[Tensor]) -> list[list[Tensor]]:
    """Each part's rows whose label isn't background, image by image."""
    flagged = Flagged(torch.cat(labels) > 0, [image.shape[0] for image in labels])
    rows = flagged.positions(torch.arange(sum(flagged.counts), device=labels[0].device))
    return [list(torch.cat(part)[rows].split(flagged.counts)) for part in parts]
