"""A DETR's matching: one launch writes the costs of the real targets, as [targets, queries], and one solves them.

Costs decide, so their arithmetic is the reference's, operation for operation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.assignment.linear_assignment import solve
from tritonops.kernels.boxes._loading import load_boxes, load_four
from tritonops.kernels.boxes._pairs import overlap
from tritonops.kernels.common.arithmetic import INFINITY, divide, exp_in_own_type, log, minimum, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices, Matrix, Vector

QUERIES, TARGETS, CLASSES = tl.constexpr(32), tl.constexpr(8), tl.constexpr(32)
FLOOR = tl.constexpr(1e-8)  # added to a probability under a logarithm
SURE = tl.constexpr(100.0)  # past this logit, FLOOR has long flattened the focal cost


@triton.jit
def _focal(logit, alpha, gamma) -> tl.tensor:
    size, floor = minimum(tl.abs(logit), SURE), rounded(FLOOR, logit.dtype)
    odds = exp_in_own_type(-size)
    likely = divide(tl.full(odds.shape, 1, odds.dtype), 1 + odds)
    log_likely = log(likely)
    if_unlikely = exp_in_own_type(gamma * log_likely) * -log(odds * likely + floor)
    if_likely = exp_in_own_type(gamma * (log_likely - size)) * -log(likely + floor)
    positive, negative = tl.where(logit < 0, if_unlikely, if_likely), tl.where(logit < 0, if_likely, if_unlikely)
    return alpha * positive - (1 - alpha) * negative


@triton.jit
def _softmax_terms(rows, stride, classes, unit, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each query's greatest logit, and the reciprocal of its denominator, which is summed in integers of `unit`."""
    peaks, first = tl.full((QUERIES, CLASSES), -INFINITY, DTYPE), 0
    while first < classes:
        label = first + tl.arange(0, CLASSES)[None, :].to(tl.int64)
        logit = tl.load(rows[:, None] + label * stride, label < classes, -INFINITY).to(DTYPE)
        peaks = tl.maximum(peaks, tl.where(logit == logit, logit, INFINITY))
        first += CLASSES
    peak = tl.max(peaks, 1)
    sound = tl.abs(peak) < INFINITY
    total, first = tl.zeros((QUERIES, CLASSES), tl.int64), 0
    while first < classes:
        label = first + tl.arange(0, CLASSES)[None, :].to(tl.int64)
        logit = tl.load(rows[:, None] + label * stride, label < classes, -INFINITY).to(DTYPE)
        total += (exp_in_own_type(tl.where(sound[:, None], logit - peak[:, None], 0)) * unit).to(tl.int64)
        first += CLASSES
    return peak, tl.where(sound, divide(unit + tl.zeros_like(peak), tl.sum(total, 1).to(DTYPE)), float("nan"))


@kernel()
def cost_kernel(
    costs, logits, boxes, labels, target_boxes, counts, images, queries, targets, classes, unit: tl.float64,
    cost_class: tl.float64, cost_bbox: tl.float64, cost_giou: tl.float64, alpha: tl.float64, gamma: tl.float64,
    FOCAL: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one layer's and image's queries, against all of that image's targets."""
    DTYPE: tl.constexpr = costs.dtype.element_ty
    matrix, first_query = list_and_start(queries, QUERIES)
    image = matrix % images
    count = tl.minimum(tl.load(counts.data + image * counts.stride).to(tl.int64), targets)
    if count <= 0:
        return
    query = first_query + tl.arange(0, QUERIES)
    real_query = tl.minimum(query, queries - 1).to(tl.int64)
    rows = logits.data + matrix * logits.batch_stride + real_query * logits.row_stride
    if not FOCAL:
        peak, share = _softmax_terms(rows, logits.column_stride, classes, rounded(unit, DTYPE), DTYPE)
    at = (boxes.data + matrix * boxes.batch_stride + real_query * boxes.row_stride)[None, :]
    numbers, box = load_four(at, boxes.column_stride, None, DTYPE), load_boxes(at, boxes.column_stride, "cxcywh", DTYPE)

    first = 0
    while first < count:
        target = first + tl.arange(0, TARGETS)[:, None]
        real = tl.minimum(target, count - 1)
        label = tl.load(labels.data + image * labels.row_stride + real * labels.column_stride).to(tl.int64)
        known = (label >= 0) & (label < classes)
        logit = tl.load(rows[None, :] + tl.where(known, label, 0) * logits.column_stride).to(DTYPE)
        if FOCAL:
            by_class = _focal(logit, rounded(alpha, DTYPE), rounded(gamma, DTYPE))
        else:
            by_class = -(exp_in_own_type(logit - peak[None, :]) * share[None, :])

        truth_at = target_boxes.data + image * target_boxes.batch_stride + real * target_boxes.row_stride
        truth = load_four(truth_at, target_boxes.column_stride, None, DTYPE)
        distance = tl.abs(truth[0] - numbers[0])
        for i in tl.static_range(1, 4):
            distance += tl.abs(truth[i] - numbers[i])
        giou = overlap(load_boxes(truth_at, target_boxes.column_stride, "cxcywh", DTYPE), box, 0.0, "generalized")
        cost = rounded(cost_class, DTYPE) * by_class + rounded(cost_bbox, DTYPE) * distance
        cost = tl.where(known, cost - rounded(cost_giou, DTYPE) * giou, float("nan"))
        place = (matrix * targets + target) * queries + query[None, :]
        tl.store(costs + place, cost, (target < count) & (query[None, :] < queries))
        first += TARGETS


def hungarian_match(
    logits: Tensor, boxes: Tensor, labels: Tensor, target_boxes: Tensor, counts: Tensor,
    cost_class: float, cost_bbox: float, cost_giou: float, class_cost: str, alpha: float, gamma: float,
) -> Tensor:  # fmt: skip
    (*batch, queries, classes), (images, targets) = logits.shape, labels.shape
    matches = logits.new_empty(*batch, targets, dtype=torch.int64)
    if not (targets and logits.numel()):
        return matches.fill_(-1)
    logits, boxes = logits.flatten(0, -3), boxes.flatten(0, -3)
    matrices = logits.shape[0]
    costs = logits.new_empty(matrices, targets, queries, dtype=compute_dtype(logits, boxes, target_boxes))
    cost_kernel.launch(
        list_grid(matrices, queries, QUERIES.value), costs, Matrices(logits, *logits.stride()),
        Matrices(boxes, *boxes.stride()), Matrix(labels, *labels.stride()),
        Matrices(target_boxes, *target_boxes.stride()), Vector(counts, *counts.stride()), images, queries, targets,
        classes, float(2**62 >> classes.bit_length()), cost_class, cost_bbox, cost_giou, alpha, gamma,
        class_cost == "focal",
    )  # fmt: skip
    solve(None, matches, costs, counts, None, images, False)
    return matches
