"""The matching of a DETR's queries to its targets."""

import sys

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_tensor, checked_float, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.wrapper import operator
from tritonops.ops.linear_assignment import Counts, check_sides, checked_counts

_FINITE = (-sys.float_info.max, sys.float_info.max)


def hungarian_match(
    logits: Tensor,
    boxes: Tensor,
    labels: Tensor,
    target_boxes: Tensor,
    counts: Counts,
    *,
    cost_class: float = 2.0,
    cost_bbox: float = 5.0,
    cost_giou: float = 2.0,
    class_cost: str = "focal",
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """A DETR's matcher, for all layers and images at once.

    It gives each target a query of its own, at the least total cost, and makes no host sync.

    A pair costs `cost_class * class cost + cost_bbox * L1 distance - cost_giou * GIoU`, in float32 or wider. It is
    forbidden if that isn't finite, or if the target's label is not a class.

    For the sigmoid p of the label's logit, the focal cost is
    `alpha * (1 - p) ** gamma * -log(p + 1e-8) - (1 - alpha) * p ** gamma * -log(1 - p + 1e-8)`.
    The costs take `layers * B * T * Q` numbers of memory.

    Args:
        logits: `[..., B, Q, classes]`. The leading dimensions are usually the decoder's layers.
        boxes: `[..., B, Q, 4]` as `(cx, cy, w, h)`.
        labels: integers `[B, T]`, padded with anything.
        target_boxes: `[B, T, 4]` as `(cx, cy, w, h)`, padded with anything.
        counts: `[B]`, the number of targets of each image.
        cost_class: the weight of the class cost.
        cost_bbox: the weight of the L1 distance between the boxes' four numbers.
        cost_giou: the weight of the generalized IoU.
        class_cost: `"focal"`, the focal loss of the label's logit as a positive less that as a negative; or
            `"softmax"`, the label's probability negated.
        alpha: the focal loss's weight of positives, in [0, 1].
        gamma: its exponent, not negative.

    Returns:
        int64 `[..., B, T]`: each target's query, or -1 for padding and for a target that got none.
    """
    check_tensor("logits", logits, ..., "B", "Q", "classes", dtypes=FLOATS)
    *layers, images, queries, _ = logits.shape
    check_tensor("boxes", boxes, *layers, images, queries, 4)
    check_tensor("labels", labels, images, "T", dtypes=INTEGERS)
    targets = labels.shape[1]
    check_tensor("target_boxes", target_boxes, images, targets, 4)
    check_sides("logits and labels", queries, targets)
    check_choice("class_cost", class_cost, ("focal", "softmax"))
    return _hungarian_match(
        detached(logits),
        detached(boxes),
        labels,
        detached(target_boxes),
        checked_counts("counts", counts, [images], targets, logits.device),
        checked_float("cost_class", cost_class, *_FINITE),
        checked_float("cost_bbox", cost_bbox, *_FINITE),
        checked_float("cost_giou", cost_giou, *_FINITE),
        class_cost,
        checked_float("alpha", alpha, 0, 1),
        checked_float("gamma", gamma, 0, 1e30),
    )


@operator("assignment.hungarian", "* Q _, * Q 4, B T, B T 4, B")
def _hungarian_match(
    logits: Tensor, boxes: Tensor, labels: Tensor, target_boxes: Tensor, counts: Tensor,
    cost_class: float, cost_bbox: float, cost_giou: float, class_cost: str, alpha: float, gamma: float,
) -> Tensor:  # fmt: skip
    return logits.new_empty(*logits.shape[:-2], labels.shape[1], dtype=torch.int64)
