"""Assigning anchors to ground truth. IoUs are computed where they are needed, and never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import all_finite, cdiv, rounded, triton_dtype
from tritonops.kernels._pairs import overlap
from tritonops.kernels.boxes import load_boxes

TRUTHS, ANCHORS = tl.constexpr(4), tl.constexpr(128)  # the tile of one warp
SPAN = tl.constexpr(16 * ANCHORS.value)
BELOW_LOW, BETWEEN = tl.constexpr(-1), tl.constexpr(-2)
_LAYOUT = {
    "do_not_specialize": ["truths", "count", "truth_row", "truth_column", "anchor_row", "anchor_column"],
    "do_not_specialize_on_alignment": ["gt_boxes", "anchors"],
}


@triton.jit
def _load(boxes, index, count, row_stride, column_stride, DTYPE: tl.constexpr) -> tuple:
    """Boxes, and which are finite. Past the end the last one repeats, which changes no maximum."""
    box = load_boxes(boxes + tl.minimum(index, count - 1).to(tl.int64) * row_stride, column_stride, "xyxy", DTYPE)
    return box, all_finite((box.x1, box.y1, box.x2, box.y2))


@triton.jit
def _iou(truth, anchor) -> tl.tensor:
    """A box that isn't finite has an infinite or NaN union with any other, and so gets 0."""
    iou = overlap(truth, anchor, 0, "iou")
    return tl.where(iou > 0, iou, 0)


@triton.jit(**_LAYOUT)
def _peaks_kernel(gt_boxes, anchors, peaks, truths, count, truth_row, truth_column, anchor_row, anchor_column) -> None:
    """`peaks[span, truth]`: the ground truth's highest IoU with a span of anchors."""
    DTYPE: tl.constexpr = peaks.dtype.element_ty
    span, first = list_and_start(truths, TRUTHS)
    index = first + tl.arange(0, TRUTHS)[:, None]
    truth, _ = _load(gt_boxes, index, truths, truth_row, truth_column, DTYPE)
    peak = tl.zeros((TRUTHS, ANCHORS), DTYPE)
    start = span * SPAN
    while start < tl.minimum((span + 1) * SPAN, count):
        anchor, _finite = _load(
            anchors, start + tl.arange(0, ANCHORS)[None, :], count, anchor_row, anchor_column, DTYPE
        )
        peak = tl.maximum(peak, _iou(truth, anchor))
        start += ANCHORS
    tl.store(peaks + span * truths + index, tl.max(peak, 1, keep_dims=True), index < truths)


@triton.jit(**_LAYOUT)
def _match_kernel(
    gt_boxes, anchors, peaks, matches, truths, count, truth_row, truth_column, anchor_row, anchor_column,
    high: tl.float64, low: tl.float64, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    """With `peaks`, an anchor that reaches some ground truth's highest IoU keeps its match however poor."""
    column = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    anchor, finite_anchor = _load(anchors, column, count, anchor_row, anchor_column, DTYPE)
    best, match = tl.full((ANCHORS,), -1, DTYPE), tl.zeros((ANCHORS,), tl.int32)
    promoted = tl.zeros((ANCHORS,), tl.int1)
    index = 0
    while index < truths:
        truth, finite = _load(gt_boxes, index, truths, truth_row, truth_column, DTYPE)
        iou = tl.where(finite, _iou(truth, anchor), -1)
        match, best = tl.where(iou > best, index, match), tl.maximum(iou, best)
        if peaks is not None:
            promoted |= iou == tl.load(peaks + index)
        index += 1
    verdict = tl.where(best >= rounded(low, best.dtype), BETWEEN, BELOW_LOW)
    verdict = tl.where(promoted | (best >= rounded(high, best.dtype)), match, verdict)
    tl.store(matches + column, tl.where(finite_anchor & (best >= 0), verdict, BELOW_LOW), column < count)


def match_boxes(gt_boxes: Tensor, anchors: Tensor, high: float, low: float, allow_low_quality: bool) -> Tensor:
    truths, count, dtype = len(gt_boxes), len(anchors), compute_dtype(gt_boxes, anchors)
    if truths == 0 or count == 0:
        return anchors.new_full((count,), BELOW_LOW.value, dtype=torch.int64)
    layout, peaks = (truths, count, *gt_boxes.stride(), *anchors.stride()), None
    if allow_low_quality:
        spans = anchors.new_empty(cdiv(count, SPAN.value), truths, dtype=dtype)
        grid = list_grid(len(spans), truths, TRUTHS.value)
        _peaks_kernel[grid](gt_boxes, anchors, spans, *layout, num_warps=1, enable_fp_fusion=False)
        peaks = spans.amax(0)
    matches = anchors.new_empty(count, dtype=torch.int64)
    _match_kernel[(cdiv(count, ANCHORS.value),)](
        gt_boxes, anchors, peaks, matches, *layout, high, low, triton_dtype(gt_boxes, anchors),
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return matches
