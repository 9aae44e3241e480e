"""The criterion of RF-DETR's instance segmentation. Its detector has LW-DETR's."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.ops.overlap import generalized_box_iou
from tritonops.patches.transformers import _matching
from tritonops.patches.transformers._criteria import Criterion, layers_and_groups, loss_dict
from tritonops.patches.transformers._layers import Losses, Matched, Outputs, stacks, widened
from tritonops.patches.transformers._masks import TrueMasks
from tritonops.patches.transformers._targets import Annotations, Targets, corners, count_under_torch

ALPHA, FLOOR = 0.25, 1e-8  # of the focal cost
OVERSAMPLING, UNCERTAIN_SHARE = 3, 0.75  # of the loss's points


@hidden_from_dynamo  # its shapes change with every batch
def forward(family: Criterion, self: Any, outputs: Outputs, targets: Annotations) -> Losses:
    from transformers.loss import loss_rf_detr  # only here, since older releases lack it

    (layers, groups), matcher = layers_and_groups(self, outputs), self.matcher
    images, queries, classes = outputs["logits"].shape
    (stack,), padded = stacks(layers), Targets.of(targets, classes)
    truth = TrueMasks([image["masks"] for image in targets], padded, queries, groups, "nearest")

    def choose_points(masks: Tensor) -> Tensor:
        height, width = masks.shape[2:]
        count = max(height, height * width // self.mask_point_sample_ratio) if len(masks) else 1
        return loss_rf_detr.sample_points_using_uncertainty(masks, count, OVERSAMPLING, UNCERTAIN_SHARE)

    # Transformers takes this number from the shape of the boxes, not of the masks.
    count = images * queries * 4 // matcher.mask_point_sample_ratio
    owned, sums = [], []
    for layer in stack.layers:  # in the order of the random numbers
        masks = layer["pred_masks"]
        entropy, dice = truth.costs(masks, torch.rand(1, count, 2, device=masks.device).expand(images, -1, -1))
        cost = _box_costs(matcher, layer, padded)[..., : dice.shape[-1]]
        cost = cost.add(entropy, alpha=matcher.cost_mask_class).add(dice, alpha=matcher.cost_mask_dice)
        owned.append(_matching.by_cost(cost, padded, groups))
        sums.append(truth.losses(masks, owned[-1], choose_points))

    batch = Matched(stack, padded, torch.stack(owned), count_under_torch(groups * padded.total, padded.device), groups)
    entropy, dice = torch.stack(sums, 1) / batch.count
    return loss_dict(layers, [batch], [family.losses(self, batch) | {"loss_mask_ce": entropy, "loss_mask_dice": dice}])


def applies(self: Any, outputs: Outputs) -> bool:
    layers, _ = layers_and_groups(self, outputs)
    return "masks" in self.losses and all(layer["logits"].shape == outputs["logits"].shape for layer in layers.values())


@torch.no_grad()
def _box_costs(matcher: Any, layer: Outputs, targets: Targets) -> Tensor:
    """What `hungarian_match` would solve, `[B, Q, slots]`."""
    logits, boxes = widened(layer["logits"]), widened(layer["pred_boxes"])
    yes = logits.gather(-1, targets.labels[:, None].expand(-1, logits.shape[1], -1)).sigmoid()
    no = 1 - yes
    by_class = (1 - ALPHA) * yes.square() * (no + FLOOR).log() - ALPHA * no.square() * (yes + FLOOR).log()
    distance = (boxes[:, :, None] - targets.boxes[:, None]).abs().sum(-1)
    giou = generalized_box_iou(torch.cat(corners(boxes), -1), torch.cat(corners(targets.boxes), -1))
    return matcher.class_cost * by_class + matcher.bbox_cost * distance - matcher.giou_cost * giou
