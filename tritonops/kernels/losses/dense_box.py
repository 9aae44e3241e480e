"""The box loss of a dense head. A program is one warp with a lane for each anchor.

Few anchors have a weight, and they lie in clusters, so most programs read nothing else.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._gaussian_gradient import by_numbers, probiou_gradient
from tritonops.kernels.boxes._gaussians import gaussians_of, load_five, probiou
from tritonops.kernels.boxes._loading import Boxes, load_four
from tritonops.kernels.boxes._pairs import overlap, overlap_gradient
from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.losses._distribution import cross_entropy, side_distances, store_slopes, target_of

ANCHORS = tl.constexpr(32)
ZEROS = tl.constexpr(256)  # stored at a time
PARTS = tl.constexpr(1024)  # added at a time


class Head(NamedTuple):
    """The last two are `None` together."""

    predicted: Any
    targets: Any
    weights: Any
    logits: Any
    points: Any


@kernel(threads=32, unit=["head.logits.column_stride"])
def _loss_kernel(head, parts, anchors, bins, min_variance: tl.float64, eps: tl.float64, NUMBERS: tl.constexpr) -> None:
    """Stores this program's two sums in `parts` [programs, 2]."""
    DTYPE: tl.constexpr = parts.dtype.element_ty
    image, _first, anchor, weight = _weights(head.weights, anchors, DTYPE)
    used = weight != 0
    iou_sum, dfl_sum = tl.zeros((), DTYPE), tl.zeros((), DTYPE)
    if tl.max(used.to(tl.int32)) != 0:
        box = _load(head.predicted, image, anchor, used, NUMBERS, DTYPE)
        target = _load(head.targets, image, anchor, used, NUMBERS, DTYPE)
        pad, floor = rounded(eps, DTYPE), rounded(min_variance, tl.float64)
        if NUMBERS == 4:
            iou = overlap(_upright(box, pad), _upright(target, pad), pad, "complete", True)
        else:
            iou = probiou(gaussians_of(box, floor), gaussians_of(target, floor), pad)
        iou_sum = tl.sum(tl.where(used, weight * (1 - iou), 0))
        if head.logits is not None:
            distances, logits = _distances(head.points, anchor, used, target), _rows(head.logits, image, anchor)
            stride, entropy, side = head.logits.column_stride, tl.zeros_like(weight), 0
            while side < 4:
                at = logits + tl.cast(side, tl.int64) * bins * stride
                entropy += cross_entropy(at, stride, bins, used, target_of(distances, side, bins))[0]
                side += 1
            dfl_sum = tl.sum(tl.where(used, weight * (0.25 * entropy), 0))
    parts += 2 * tl.program_id(0).to(tl.int64)
    tl.store(parts, iou_sum)
    tl.store(parts + 1, dfl_sum)


@kernel(threads=256)
def _total_kernel(parts, iou_loss, dfl_loss, programs) -> None:
    """Program 0 adds up the first loss, and program 1 the second."""
    total, start = tl.zeros((PARTS,), tl.float64), tl.zeros((), tl.int64)
    while start < programs:
        part = start + tl.arange(0, PARTS)
        total += tl.load(parts + 2 * part + tl.program_id(0), part < programs, 0)
        start += PARTS
    result = tl.sum(total)
    tl.store(iou_loss, result, tl.program_id(0) == 0)
    tl.store(dfl_loss, result, tl.program_id(0) == 1)


@kernel(threads=32, unit=["head.logits.column_stride"])
def _backward_kernel(
    grad, dfl_grad, head, of_boxes, of_logits, anchors, bins, min_variance: tl.float64, eps: tl.float64,
    NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = grad.dtype.element_ty
    image, first, anchor, weight = _weights(head.weights, anchors, DTYPE)
    used, present, row = weight != 0, anchor < anchors, image * anchors + anchor
    if tl.max(used.to(tl.int32)) == 0:
        count = tl.minimum(anchors - first, ANCHORS).to(tl.int64)
        _store_zeros(of_boxes + (image * anchors + first) * NUMBERS, count * NUMBERS)
        if head.logits is not None:
            _store_zeros(of_logits + (image * anchors + first) * 4 * bins, count * 4 * bins)
    else:
        box = _load(head.predicted, image, anchor, used, NUMBERS, DTYPE)
        target = _load(head.targets, image, anchor, used, NUMBERS, DTYPE)
        pad, floor, upstream = rounded(eps, DTYPE), rounded(min_variance, tl.float64), -_upstream(grad, weight)
        if NUMBERS == 4:
            slopes = overlap_gradient(_upright(box, pad), _upright(target, pad), upstream, pad, "complete", True)
        else:
            own = gaussians_of(box, floor)
            slopes = by_numbers(probiou_gradient(own, gaussians_of(target, floor), upstream, pad), box, own)
        for i in tl.static_range(NUMBERS):
            tl.store(of_boxes + row * NUMBERS + i, slopes[i], present)
        if head.logits is not None:
            distances, logits = _distances(head.points, anchor, used, target), _rows(head.logits, image, anchor)
            stride, per_side, side = head.logits.column_stride, 0.25 * _upstream(dfl_grad, weight), 0
            while side < 4:
                out, at = of_logits + (row * 4 + side) * bins, logits + tl.cast(side, tl.int64) * bins * stride
                store_slopes(out, present, at, stride, bins, per_side != 0, target_of(distances, side, bins), per_side)
                side += 1


@triton.jit
def _weights(weights, anchors, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's image, its first anchor, all its anchors, and their weights."""
    image, first = list_and_start(anchors, ANCHORS)
    anchor = (first + tl.arange(0, ANCHORS)).to(tl.int64)
    at = weights.data + image * weights.row_stride + anchor * weights.column_stride
    return image, first, anchor, tl.load(at, anchor < anchors, 0).to(DTYPE)


@triton.jit
def _upstream(grad, weight) -> tl.tensor:
    """An infinity becomes NaN, as in the other box losses."""
    product = tl.load(grad) * weight
    return tl.where(weight == 0, 0, product + 0 * product)


@triton.jit
def _rows(view, image, anchor) -> tl.tensor:
    return view.data + image * view.batch_stride + anchor * view.row_stride


@triton.jit
def _load(boxes, image, anchor, used, NUMBERS: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    if NUMBERS == 4:
        return load_four(_rows(boxes, image, anchor), boxes.column_stride, used, DTYPE)
    else:
        return load_five(_rows(boxes, image, anchor), boxes.column_stride, used, DTYPE)


@triton.jit
def _upright(box, eps) -> Boxes:
    return Boxes(box[0], box[1], box[2], box[3], box[2] - box[0], box[3] - box[1] + eps)


@triton.jit
def _distances(points, anchor, used, target) -> tuple[tl.tensor, ...]:
    at = points.data + anchor * points.row_stride
    x, y = tl.load(at, used).to(target[0].dtype), tl.load(at + points.column_stride, used).to(target[0].dtype)
    return side_distances(target, x, y)


@triton.jit
def _store_zeros(out, count) -> None:
    start = tl.zeros((), tl.int64)
    while start < count:
        place = start + tl.arange(0, ZEROS)
        tl.store(out + place, 0.0, place < count)
        start += ZEROS


def dense_box_loss(
    pred_bboxes: Tensor, target_bboxes: Tensor, weights: Tensor, pred_dist: Tensor | None, anchor_points: Tensor | None,
    min_variance: float, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors = (pred_bboxes, target_bboxes, weights, pred_dist, anchor_points)
    (images, anchors, numbers), dtype = pred_bboxes.shape, compute_dtype(*(t for t in tensors if t is not None))
    (programs,) = list_grid(images, anchors, ANCHORS.value)
    if not programs:
        return weights.new_zeros((), dtype=dtype), weights.new_zeros((), dtype=dtype)
    parts, (head, bins) = weights.new_empty(programs, 2, dtype=dtype), _head(*tensors)
    _loss_kernel.launch((programs,), head, parts, anchors, bins, min_variance, eps, numbers)
    losses = parts.new_empty(()), parts.new_empty(())
    _total_kernel.launch((2,), parts, *losses, programs)
    return losses


def dense_box_loss_backward(
    grad: Tensor, dfl_grad: Tensor, pred_bboxes: Tensor, target_bboxes: Tensor, weights: Tensor,
    pred_dist: Tensor | None, anchor_points: Tensor | None, min_variance: float, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    images, anchors, numbers = pred_bboxes.shape
    head, bins = _head(pred_bboxes, target_bboxes, weights, pred_dist, anchor_points)
    of_boxes = pred_bboxes.new_empty(images, anchors, numbers)
    of_logits = (pred_bboxes if pred_dist is None else pred_dist).new_empty(images, anchors, 4 * bins)
    if images * anchors:
        _backward_kernel.launch(
            list_grid(images, anchors, ANCHORS.value), grad, dfl_grad, head, of_boxes, of_logits if bins else None,
            anchors, bins, min_variance, eps, numbers,
        )  # fmt: skip
    return of_boxes, of_logits


def _head(
    predicted: Tensor, targets: Tensor, weights: Tensor, logits: Tensor | None, points: Tensor | None
) -> tuple[Head, int]:
    """With the number of bins."""
    boxes = Matrices(predicted, *predicted.stride()), Matrices(targets, *targets.stride())
    weighted = *boxes, Matrix(weights, *weights.stride())
    if logits is None or points is None or logits.shape[2] < 4:
        return Head(*weighted, None, None), 0
    return Head(*weighted, Matrices(logits, *logits.stride()), Matrix(points, *points.stride())), logits.shape[2] // 4
