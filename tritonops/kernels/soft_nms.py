"""Soft-NMS. Each selection changes the scores that decide the next, so one program makes them all, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._math import all_finite, divide, exp, rounded, triton_dtype
from tritonops.kernels._ranking import score_keys
from tritonops.kernels._suppression import side
from tritonops.kernels.boxes import load_corners

BLOCK = tl.constexpr(512)


@triton.jit
def _iou(a, b, INCLUSIVE: tl.constexpr) -> tl.tensor:
    """NaN where the union is empty or a box isn't finite."""
    width = tl.maximum(side(tl.maximum(a[0], b[0]), tl.minimum(a[2], b[2]), INCLUSIVE), 0)
    height = tl.maximum(side(tl.maximum(a[1], b[1]), tl.minimum(a[3], b[3]), INCLUSIVE), 0)
    a_area = side(a[0], a[2], INCLUSIVE) * side(a[1], a[3], INCLUSIVE)
    b_area = side(b[0], b[2], INCLUSIVE) * side(b[1], b[3], INCLUSIVE)
    iou = divide(width * height, a_area + b_area - width * height)
    return tl.where(all_finite(a), tl.where(all_finite(b), iou, float("nan")), float("nan"))


@triton.jit
def _weight(iou, iou_threshold, sigma, METHOD: tl.constexpr) -> tl.tensor:
    """1 where `iou` is NaN."""
    if METHOD == "gaussian":
        wide = iou.to(tl.float64)
        return tl.where(iou > 0, exp(-(wide * wide) / rounded(sigma, wide.dtype)), 1)
    elif METHOD == "linear":
        return tl.where(iou >= rounded(iou_threshold, iou.dtype), 1 - iou, 1)
    else:
        return tl.where(iou >= rounded(iou_threshold, iou.dtype), 0.0, 1.0)


@triton.jit(
    do_not_specialize=["count", "limit", "tensorflow", "box_row", "box_column", "score_row", "label_row"],
    do_not_specialize_on_alignment=["boxes", "scores", "idxs", "current", "remaining"],
)
def _soft_nms_kernel(
    boxes, scores, idxs, current, remaining, out_indices, out_scores, out_count, count, limit, tensorflow,
    iou_threshold: tl.float64, sigma: tl.float64, min_score: tl.float64, box_row, box_column, score_row, label_row,
    METHOD: tl.constexpr, INCLUSIVE: tl.constexpr, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over the boxes applies the last selection and finds the next. The first pass only finds."""
    lanes = tl.arange(0, BLOCK)
    no_keys = score_keys(tl.full((BLOCK,), float("-inf"), current.dtype.element_ty)) - 1
    selections, chosen, going = 0, 0, True
    while going:
        winner = load_corners(boxes + tl.cast(chosen, tl.int64) * box_row, box_column, None, tensorflow, DTYPE)
        best_keys, best_indices = no_keys, lanes
        start = 0
        while start < count:
            index = start + lanes
            wide, present = index.to(tl.int64), index < count
            if selections == 0:
                score, alive = tl.load(scores + wide * score_row, present).to(current.dtype.element_ty), present
            else:
                score, alive = tl.load(current + index, present), tl.load(remaining + index, present, 0) != 0
                tl.store(out_scores + selections - 1 + 0 * lanes, score, index == chosen)
                box = load_corners(boxes + wide * box_row, box_column, present, tensorflow, DTYPE)
                weight = _weight(_iou(winner, box, INCLUSIVE), iou_threshold, sigma, METHOD).to(score.dtype)
                if idxs is not None:
                    label = tl.load(idxs + tl.cast(chosen, tl.int64) * label_row)
                    weight = tl.where(tl.load(idxs + wide * label_row, present) == label, weight, 1)
                score = tl.where(score > 0, tl.where(weight == 0, 0, score * weight), score)
                alive &= (index != chosen) & ~(score < rounded(min_score, score.dtype))
            if tensorflow != 0:
                alive &= score > rounded(min_score, score.dtype)
            tl.debug_barrier()  # with 64-wide warps, two threads have loaded each score
            tl.store(current + index, score, present)
            tl.store(remaining + index, alive.to(tl.int8), present)
            keys = score_keys(score)
            better = alive & (keys > best_keys)
            best_keys, best_indices = tl.where(better, keys, best_keys), tl.where(better, index, best_indices)
            start += BLOCK

        best = tl.max(best_keys)
        chosen = tl.min(tl.where((best_keys == best) & (best_keys != no_keys), best_indices, count))
        going = (chosen < count) & (selections < limit)
        tl.store(out_indices + selections, chosen, going)
        selections += going.to(tl.int32)
        tl.debug_barrier()
    tl.store(out_count, selections)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    max_output: int | None,
    method: str,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    inclusive: bool,
    tensorflow: bool,
) -> tuple[Tensor, Tensor]:
    count = len(boxes)
    limit = count if max_output is None else min(count, max_output)
    indices, decayed = boxes.new_empty(limit, dtype=torch.int64), boxes.new_empty(limit, dtype=compute_dtype(scores))
    if limit == 0:
        return indices, decayed
    found = boxes.new_empty((), dtype=torch.int32)
    _soft_nms_kernel[(1,)](
        boxes, scores, idxs, decayed.new_empty(count), boxes.new_empty(count, dtype=torch.int8), indices, decayed,
        found, count, limit, int(tensorflow), iou_threshold, sigma, min_score,
        *boxes.stride(), scores.stride(0), 0 if idxs is None else idxs.stride(0),
        method, inclusive, triton_dtype(boxes),
        num_warps=16, enable_fp_fusion=False,
    )  # fmt: skip
    selections = int(found)
    return indices[:selections], decayed[:selections]
