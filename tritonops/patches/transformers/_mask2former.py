"""Mask2Former's criterion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.torch_private import hidden_from_dynamo
from tritonops.patches.transformers import _matching
from tritonops.patches.transformers._layers import Losses, Outputs, by_layer, classes_of, one_or_nan, stacked
from tritonops.patches.transformers._masks import TrueMasks
from tritonops.patches.transformers._targets import Targets, count_under_accelerate
from tritonops.patches.transformers._terms import weighted_cross_entropy


@hidden_from_dynamo  # its shapes change with every batch
def forward(
    self: Any, masks_queries_logits: Tensor, class_queries_logits: Tensor, mask_labels: Sequence[Tensor],
    class_labels: Sequence[Tensor], auxiliary_predictions: Sequence[Outputs] | None = None,
) -> Losses:  # fmt: skip
    last = {"masks_queries_logits": masks_queries_logits, "class_queries_logits": class_queries_logits}
    layers = {"": last} | {f"_{index}": layer for index, layer in enumerate(auxiliary_predictions or ())}
    logits, matcher = stacked(layers.values(), "class_queries_logits"), self.matcher
    _, images, queries, classes = logits.shape
    targets = Targets(class_labels, classes)
    truth = TrueMasks(mask_labels, targets, queries, 1, "bilinear")
    labels = targets.labels[:, None, : truth.padded.shape[1]].expand(len(layers), -1, queries, -1)
    class_costs = logits.detach().softmax(-1).gather(-1, labels) * -matcher.cost_class

    def choose_points(masks: Tensor) -> Tensor:
        ratios = self.oversample_ratio, self.importance_sample_ratio
        return self.sample_points_using_uncertainty(masks, self.calculate_uncertainty, self.num_points, *ratios)

    # Masks go a layer at a time: that is the order of the random numbers, and a stack of them would take gigabytes.
    owned, sums = [], []
    for layer, cost in zip(layers.values(), class_costs, strict=True):
        masks = layer["masks_queries_logits"]
        points = torch.cat([torch.rand(1, matcher.num_points, 2, device=masks.device) for _ in range(images)])
        entropy, dice = truth.costs(masks, points)
        cost = cost.add(entropy, alpha=matcher.cost_mask).add(dice, alpha=matcher.cost_dice)
        owned.append(_matching.by_cost(cost, targets))
        sums.append(truth.losses(masks, owned[-1], choose_points))

    slots = torch.stack(owned)
    health = one_or_nan(slots, targets, 1)
    entropy, dice = torch.stack(sums, 1) * (health / count_under_accelerate(targets.total, targets.device))
    wanted = classes_of(slots, targets, self.num_labels)
    by_class = weighted_cross_entropy(logits, wanted, self.empty_weight)
    losses = by_layer(list(layers), {"loss_mask": entropy, "loss_dice": dice, "loss_cross_entropy": by_class})
    return {name: loss for layer in losses.values() for name, loss in layer.items()}
