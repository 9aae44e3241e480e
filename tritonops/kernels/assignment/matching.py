"""Assigning anchors to ground truth. IoUs are computed where they are needed, and never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_boxes
from tritonops.kernels.boxes._pairs import overlap
from tritonops.kernels.common.arithmetic import all_finite, cdiv, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix

TRUTHS = tl.constexpr(4)  # of one warp's tile
SPAN = tl.constexpr(2048)
BELOW_LOW, BETWEEN = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit
def _load(boxes, index, count, DTYPE: tl.constexpr) -> tuple:
    """Boxes, and which are finite. Past the end the last one repeats, which changes no maximum."""
    first = boxes.data + tl.minimum(index, count - 1).to(tl.int64) * boxes.row_stride
    box = load_boxes(first, boxes.column_stride, "xyxy", DTYPE)
    return box, all_finite((box.x1, box.y1, box.x2, box.y2))


@triton.jit
def _iou(truth, anchor) -> tl.tensor:
    """A box that isn't finite has an infinite or NaN union with any other, and so gets 0."""
    iou = overlap(truth, anchor, 0, "iou")
    return tl.where(iou > 0, iou, 0)


@kernel(threads=32)
def _peaks_kernel(gt_boxes, anchors, peaks, truths, count, ANCHORS: tl.constexpr) -> None:
    """`peaks[span, truth]`: the ground truth's highest IoU with a span of anchors."""
    DTYPE: tl.constexpr = peaks.dtype.element_ty
    span, first = list_and_start(truths, TRUTHS)
    index = first + tl.arange(0, TRUTHS)[:, None]
    truth, _ = _load(gt_boxes, index, truths, DTYPE)
    peak = tl.zeros((TRUTHS, ANCHORS), DTYPE)
    start = span * SPAN
    while start < tl.minimum((span + 1) * SPAN, count):
        anchor, _finite = _load(anchors, start + tl.arange(0, ANCHORS)[None, :], count, DTYPE)
        peak = tl.maximum(peak, _iou(truth, anchor))
        start += ANCHORS
    tl.store(peaks + span * truths + index, tl.max(peak, 1, keep_dims=True), index < truths)


@kernel(threads=32)
def _match_kernel(
    gt_boxes, anchors, peaks, matches, overlaps, truths, count, high: tl.float64, low: tl.float64,
    least_claim: tl.float64, DTYPE: tl.constexpr, ANCHORS: tl.constexpr,
) -> None:  # fmt: skip
    """With `peaks`, a ground truth claims the anchors that reach its highest IoU, if that is `least_claim` or more.

    Without `overlaps` the rule is torchvision's, where a claimed anchor keeps its own best match, however poor. With
    them it is MMDetection's, where it goes to the last claimant.
    """
    column = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    anchor, finite_anchor = _load(anchors, column, count, DTYPE)
    best, match = tl.full((ANCHORS,), -1, DTYPE), tl.zeros((ANCHORS,), tl.int32)
    claimant = tl.full((ANCHORS,), -1, tl.int32)
    index = 0
    while index < truths:
        truth, finite = _load(gt_boxes, index, truths, DTYPE)
        iou = tl.where(finite, _iou(truth, anchor), -1)
        match, best = tl.where(iou > best, index, match), tl.maximum(iou, best)
        if peaks is not None:
            peak = tl.load(peaks + index)
            claimant = tl.where(iou == tl.where(peak >= rounded(least_claim, DTYPE), peak, -2), index, claimant)
        index += 1
    verdict = tl.where(best >= rounded(low, DTYPE), BETWEEN, BELOW_LOW)
    verdict = tl.where(best >= rounded(high, DTYPE), match, verdict)
    if overlaps is None:
        verdict = tl.where(finite_anchor & (best >= 0), tl.where(claimant >= 0, match, verdict), BELOW_LOW)
    else:
        verdict = tl.where(claimant >= 0, claimant, tl.where(best >= 0, verdict, BELOW_LOW))
        verdict = tl.where(finite_anchor, verdict, BETWEEN) + 1
        tl.store(overlaps + column, tl.maximum(best, 0), column < count)
    tl.store(matches + column, verdict, column < count)


def match_boxes(gt_boxes: Tensor, anchors: Tensor, high: float, low: float, allow_low_quality: bool) -> Tensor:
    if gt_boxes.shape[0] == 0:
        return anchors.new_full((anchors.shape[0],), BELOW_LOW.value, dtype=torch.int64)
    return _matched(gt_boxes, anchors, None, high, low, 0.0, allow_low_quality)


def max_iou_assign(
    gt_boxes: Tensor, anchors: Tensor, high: float, low: float, least_claim: float, claims: bool
) -> tuple[Tensor, Tensor]:
    overlaps = anchors.new_empty(anchors.shape[0], dtype=compute_dtype(gt_boxes, anchors))
    return _matched(gt_boxes, anchors, overlaps, high, low, least_claim, claims), overlaps


def _matched(
    gt_boxes: Tensor,
    anchors: Tensor,
    overlaps: Tensor | None,
    high: float,
    low: float,
    least_claim: float,
    claims: bool,
) -> Tensor:
    truths, count, block = gt_boxes.shape[0], anchors.shape[0], tuning().match_boxes_anchors
    matches = anchors.new_empty(count, dtype=torch.int64)
    if count == 0:
        return matches
    first, second, peaks = Matrix(gt_boxes, *gt_boxes.stride()), Matrix(anchors, *anchors.stride()), None
    if claims and truths:
        spans = cdiv(count, SPAN.value)
        peaks = anchors.new_empty(spans, truths, dtype=compute_dtype(gt_boxes, anchors))
        _peaks_kernel.launch(list_grid(spans, truths, TRUTHS.value), first, second, peaks, truths, count, block)
        if spans > 1:
            peaks = peaks.amax(0)
    _match_kernel.launch(
        (cdiv(count, block),), first, second, peaks, matches, overlaps, truths, count, high, low, least_claim,
        triton_dtype(gt_boxes, anchors), block,
    )  # fmt: skip
    return matches
