"""YOLO's final detections: score the candidates, order them, decode the best, suppress, and copy out the rows.

With `multi_label` candidate i is class i % classes of anchor i // classes. Otherwise it is anchor i's best class.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_boxes, load_four
from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.nms._candidates import numbers_in, pad_candidates, slots_of, store_candidates
from tritonops.kernels.nms._fast_nms import empty_candidates, fast_nms, store_oriented
from tritonops.kernels.nms._greedy import empty_results, make_plan, suppress
from tritonops.kernels.nms._passing_order import passing_order

BLOCK = tl.constexpr(128)
CHANNELS = tl.constexpr(16)


class Prediction(NamedTuple):
    """[B, 4 + classes + extra, anchors]."""

    data: Any
    image_stride: Any
    channel_stride: Any
    anchor_stride: Any


@kernel()
def _score_kernel(prediction, allowed, scores, best_classes, anchors, classes, threshold: tl.float64) -> None:
    """Each candidate's score, or -inf if it takes no part. `best_classes` is None with `multi_label`."""
    image, first = list_and_start(anchors, BLOCK)
    anchor = (first + tl.arange(0, BLOCK)).to(tl.int64)
    at = prediction.data + image * prediction.image_stride + anchor * prediction.anchor_stride
    row, present = image * anchors + anchor, anchor < anchors
    best, best_class = tl.full((BLOCK,), float("-inf"), scores.dtype.element_ty), tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < classes:
        label = start + tl.arange(0, CHANNELS)[:, None]
        inside = (label < classes) & present
        score = tl.load(at + (label.to(tl.int64) + 4) * prediction.channel_stride, inside).to(best.dtype)
        score = tl.where(inside & (score > rounded(threshold, score.dtype)), score, float("-inf"))
        if best_classes is None:
            if allowed is not None:
                score = tl.where(tl.load(allowed + label, label < classes), score, float("-inf"))
            tl.store(scores + row * classes + label, score, inside)
        else:
            top = tl.max(score, 0)
            best_class = tl.where(top > best, tl.min(tl.where(score == top, label, classes), 0), best_class)
            best = tl.maximum(best, top)
        start += CHANNELS
    if best_classes is not None:
        if allowed is not None:
            best = tl.where(tl.load(allowed + best_class), best, float("-inf"))
        tl.store(scores + row, best, present)
        tl.store(best_classes + row, best_class, present)


@triton.jit
def _describe(prediction, scores, best_classes, image, source, count, classes) -> tuple:
    """The anchor, its first channel, and the class, score and corners of an image's candidates `source`."""
    if best_classes is None:
        anchor, label = source // classes, source % classes
    else:
        anchor, label = source, tl.load(best_classes + image * count + source)
    at = prediction.data + image * prediction.image_stride + anchor * prediction.anchor_stride
    box = load_boxes(at, prediction.channel_stride, "cxcywh", scores.dtype.element_ty)
    return anchor, at, label, tl.load(scores + image * count + source), (box.x1, box.y1, box.x2, box.y2)


@kernel()
def _candidates_kernel(prediction, scores, best_classes, order, workspace, count, length, classes) -> None:
    image, first = list_and_start(length, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    source = tl.load(order + image * count + rank, rank < length, 0)
    _, _, label, score, corners = _describe(prediction, scores, best_classes, image, source, count, classes)
    slots = slots_of(numbers_in(workspace, score.dtype), image, length)
    store_candidates(slots, rank, tl.where(score > float("-inf"), source, -1), label, corners, rank < length)
    if first == 0:
        pad_candidates(slots, length)


@kernel()
def _oriented_candidates_kernel(
    prediction, scores, best_classes, order, candidates, count, length, classes, channels, agnostic
) -> None:
    image, first = list_and_start(length, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    source = tl.load(order + image * count + rank, rank < length, 0)
    _, at, label, score, _ = _describe(prediction, scores, best_classes, image, source, count, classes)
    angle = tl.load(at + tl.cast(channels - 1, tl.int64) * prediction.channel_stride).to(score.dtype)
    box = load_four(at, prediction.channel_stride, None, score.dtype) + (angle,)
    source = tl.where(score > float("-inf"), source, -1)
    store_oriented(candidates, image, length, rank, source, tl.where(agnostic != 0, 0, label), box)


@kernel()
def _rows_kernel(
    prediction, scores, best_classes, kept, out_rows, out_anchors, count, limit, classes, extra, rotated
) -> None:
    image, first = list_and_start(limit, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    row, wanted = image * limit + rank, rank < limit
    source = tl.load(kept + row, wanted, -1)
    found = source >= 0
    source = tl.maximum(source, 0)
    anchor, at, label, score, corners = _describe(prediction, scores, best_classes, image, source, count, classes)
    tl.store(out_anchors + row, tl.where(found, anchor, -1), wanted)
    out_rows += row * (6 + extra)
    centred = load_four(at, prediction.channel_stride, None, score.dtype)
    for i in tl.static_range(4):
        tl.store(out_rows + i, tl.where(found, tl.where(rotated != 0, centred[i], corners[i]), 0), wanted)
    tl.store(out_rows + 4, tl.where(found, score, 0), wanted)
    tl.store(out_rows + 5, tl.where(found, label, 0), wanted)
    start = 0
    while start < extra:
        channel = start + tl.arange(0, CHANNELS)[None, :]
        offsets = (channel.to(tl.int64) + 4 + classes) * prediction.channel_stride
        values = tl.load(at[:, None] + offsets, found[:, None] & (channel < extra), 0)
        tl.store(out_rows[:, None] + 6 + channel, values, wanted[:, None] & (channel < extra))
        start += CHANNELS


def yolo_detections(
    prediction: Tensor,
    allowed: Tensor | None,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    max_output: int,
    rotated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    images, channels, anchors = prediction.shape
    count, extra = anchors * classes if multi_label else anchors, channels - 4 - classes
    rows = prediction.new_empty(images, max_output, 6 + extra, dtype=compute_dtype(prediction))
    kept_anchors = prediction.new_empty(images, max_output, dtype=torch.int64)
    if kept_anchors.numel() == 0:
        return rows, kept_anchors, kept_anchors.new_zeros(images)

    scores = rows.new_empty(images, count)
    best_classes = None if multi_label else rows.new_empty(images, count, dtype=torch.int32)
    allowed = None if allowed is None else allowed.contiguous()
    view = Prediction(prediction, *prediction.stride())
    _score_kernel.launch(
        list_grid(images, anchors, BLOCK.value), view, allowed, scores, best_classes, anchors, classes, score_threshold
    )
    order = passing_order(scores, score_threshold)
    scored, length = (view, scores, best_classes), min(count, max_candidates)
    grid, (kept, counts) = list_grid(images, length, BLOCK.value), empty_results(rows, images, max_output)
    if rotated:
        candidates = empty_candidates(rows, images, length)
        _oriented_candidates_kernel.launch(
            grid, *scored, order, candidates, count, length, classes, channels, int(agnostic)
        )
        fast_nms(candidates, iou_threshold, kept, counts)
    else:
        plan = make_plan(rows, images, length, max_output, not agnostic)
        _candidates_kernel.launch(grid, *scored, order, plan.workspace, count, length, classes)
        suppress(plan, iou_threshold, kept, counts)
    _rows_kernel.launch(
        list_grid(images, max_output, BLOCK.value), *scored, kept, rows, kept_anchors, count, max_output, classes,
        extra, int(rotated),
    )  # fmt: skip
    return rows, kept_anchors, counts
