"""The terms of the DETRs' losses, each `[L]`. They are plain torch, and so have derivatives of any order."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tritonops.patches.transformers._layers import Losses, Matched, classes_of


def boxes(_criterion: Any, batch: Matched) -> Losses:
    distance = (batch.boxes - batch.true_boxes).abs().sum(-1)
    return {
        "loss_bbox": batch.per_object(distance),
        "loss_giou": batch.per_object(1 - batch.overlaps[1]),
    }


def weighted_cross_entropy(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Each layer's weighted mean. `cross_entropy` refuses a negative class, but for -100, which it leaves out."""
    weights = weights.to(logits.dtype)
    losses = functional.cross_entropy(logits.flatten(0, 2), classes.flatten(), weights, reduction="none")
    return losses.view(len(logits), -1).sum(1) / (weights[classes] * (classes >= 0)).sum((1, 2))


def softmax_labels(criterion: Any, batch: Matched) -> Losses:
    classes = classes_of(batch.owned, batch.targets, criterion.num_classes)
    return {"loss_ce": weighted_cross_entropy(batch.logits, classes, criterion.empty_weight)}


def focal_labels(criterion: Any, batch: Matched) -> Losses:
    wanted, alpha = batch.one_hot(criterion.num_classes), criterion.focal_alpha
    right = torch.where(wanted, batch.logits, -batch.logits)  # the logit of the right answer
    losses = functional.logsigmoid(right) * (-right).sigmoid().square()
    weighted = torch.where(wanted, -alpha * losses, (alpha - 1) * losses) if alpha >= 0 else -losses
    return {"loss_ce": batch.per_object(weighted)}


def varifocal_labels(criterion: Any, batch: Matched) -> Losses:
    """RT-DETR's: an object's class should score its box's IoU."""
    wanted = batch.one_hot(criterion.num_classes)
    score = (batch.overlaps[0][..., None] * wanted).to(batch.logits.dtype)
    weights = torch.where(wanted, score, criterion.alpha * batch.logits.detach().sigmoid() ** criterion.gamma)
    losses = functional.binary_cross_entropy_with_logits(batch.logits, score, weights, reduction="none")
    return {"loss_vfl": batch.per_object(losses)}


def iou_aware_labels(criterion: Any, batch: Matched) -> Losses:
    """LW-DETR's: an object's class should score a geometric mean of its present score and its box's IoU."""
    wanted, score, alpha = batch.one_hot(-1, from_the_end=True), batch.logits.sigmoid(), criterion.focal_alpha
    quality = (score.detach() ** alpha * batch.overlaps[0][..., None] ** (1 - alpha)).clamp(min=0.01)
    for_yes, for_no = quality * wanted, torch.where(wanted, 1 - quality, score.square())
    losses = for_yes * functional.logsigmoid(batch.logits) + for_no * functional.logsigmoid(-batch.logits)
    return {"loss_ce": -batch.per_object(losses)}


def softmax_cardinality(_criterion: Any, batch: Matched) -> Losses:
    return _cardinality(batch.logits.argmax(-1) != batch.logits.shape[-1] - 1, batch)


def sigmoid_cardinality(_criterion: Any, batch: Matched) -> Losses:
    return _cardinality(batch.logits.detach().amax(-1).sigmoid() > 0.5, batch)


def _cardinality(found: Tensor, batch: Matched) -> Losses:
    return {"cardinality_error": (found.sum(-1) - batch.targets.counts).abs().float().mean(-1)}
