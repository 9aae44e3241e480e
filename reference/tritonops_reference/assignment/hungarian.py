"""The matching of a DETR's queries to its targets (Carion et al., 2020)."""

import numpy as np

from tritonops_reference.assignment.linear_assignment import column_of_each_row
from tritonops_reference.boxes.overlap import Boxes, overlap
from tritonops_reference.common.exp import exp_in_own_type
from tritonops_reference.common.log import log
from tritonops_reference.common.types import Array, compute_type

FLOOR = 1e-8  # added to a probability under a logarithm, as in Deformable DETR and its successors
SURE = 100  # past this logit, FLOOR has long flattened the focal cost


@np.errstate(all="ignore")
def hungarian_match(
    logits: Array, boxes: Array, labels: Array, target_boxes: Array, counts: Array,
    cost_class: float, cost_bbox: float, cost_giou: float, class_cost: str, alpha: float, gamma: float,
) -> Array:  # fmt: skip
    """Each target's query, or -1. Costs are [..., targets, queries]."""
    real, classes = compute_type(logits, boxes, target_boxes).type, logits.shape[-1]
    matches = np.full((*logits.shape[:-2], labels.shape[1]), -1, np.int64)
    for image, count in enumerate(counts if classes else ()):
        label, truth = (
            labels[image, : max(count, 0)].astype(np.int64),
            target_boxes[image, : max(count, 0)].astype(real),
        )
        scores, predicted = logits[..., image, :, :].astype(real), boxes[..., image, :, :].astype(real)
        known = (label >= 0) & (label < classes)
        chosen = np.where(known, label, 0)
        by_class = _focal(scores[..., chosen], alpha, gamma) if class_cost == "focal" else -_softmax(scores, chosen)

        truth, predicted = truth.T.copy(), np.moveaxis(predicted, -1, 0).copy()[..., None, :]
        truth = truth.reshape(4, *[1] * (predicted.ndim - 3), -1, 1)
        gaps = np.abs(truth - predicted)
        cost = real(cost_class) * by_class.swapaxes(-1, -2) + real(cost_bbox) * (gaps[0] + gaps[1] + gaps[2] + gaps[3])
        cost -= real(cost_giou) * overlap(_from_centres(truth), _from_centres(predicted), "generalized", 0)
        cost[..., ~known, :] = np.nan
        for layer in np.ndindex(cost.shape[:-2]):
            matches[layer][image, : len(label)] = column_of_each_row(cost[layer])
    return matches


def _from_centres(numbers: Array) -> Boxes:
    centre, size = numbers[:2], numbers[2:]
    return Boxes(centre - size / 2, centre + size / 2, size)


def _focal(logits: Array, alpha: float, gamma: float) -> Array:
    """The loss of a positive less that of a negative. Neither probability is taken as 1 less the other."""
    real, size = logits.dtype.type, np.minimum(np.abs(logits), SURE)
    odds = exp_in_own_type(-size)
    likely = 1 / (1 + odds)
    unlikely, log_likely = odds * likely, log(likely)
    if_unlikely = exp_in_own_type(real(gamma) * log_likely) * -log(unlikely + real(FLOOR))
    if_likely = exp_in_own_type(real(gamma) * (log_likely - size)) * -log(likely + real(FLOOR))
    positive, negative = np.where(logits < 0, if_unlikely, if_likely), np.where(logits < 0, if_likely, if_unlikely)
    return real(alpha) * positive - (1 - real(alpha)) * negative


def _softmax(logits: Array, chosen: Array) -> Array:
    """The probabilities of the `chosen` classes. Their denominator is summed in integers, so in no particular order."""
    real = logits.dtype.type
    terms, unit = exp_in_own_type(logits - logits.max(-1, keepdims=True)), real(2**62 >> logits.shape[-1].bit_length())
    sound = ~np.isnan(terms).any(-1, keepdims=True)
    total = np.where(sound, terms * unit, 0).astype(np.int64).sum(-1, keepdims=True).astype(real)
    return terms[..., chosen] * np.where(sound, unit / total, np.nan)
