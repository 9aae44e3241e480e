"""YOLO's final detections: score the candidates, order them, decode the best, suppress, and copy out the rows.

With `multi_label` candidate i is class i % classes of anchor i // classes. Otherwise it is anchor i's best class.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._candidates import empty_candidates, pad_candidates, store_candidates
from tritonops.kernels._greedy import suppress
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import rounded
from tritonops.kernels._ranking import descending_order
from tritonops.kernels.boxes import load_boxes

BLOCK = tl.constexpr(128)
CHANNELS = tl.constexpr(16)
_STRIDES = ["image_stride", "channel_stride", "anchor_stride"]


@triton.jit(do_not_specialize=["anchors", "classes", *_STRIDES], do_not_specialize_on_alignment=["prediction"])
def _score_kernel(
    prediction, allowed, scores, best_classes, anchors, classes, threshold: tl.float64,
    image_stride, channel_stride, anchor_stride,
) -> None:  # fmt: skip
    """Each candidate's score, or -inf if it takes no part. `best_classes` is None with `multi_label`."""
    image, first = list_and_start(anchors, BLOCK)
    anchor = (first + tl.arange(0, BLOCK)).to(tl.int64)
    prediction += image * image_stride + anchor * anchor_stride
    row, present = image * anchors + anchor, anchor < anchors
    best, best_class = tl.full((BLOCK,), float("-inf"), scores.dtype.element_ty), tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < classes:
        label = start + tl.arange(0, CHANNELS)[:, None]
        inside = (label < classes) & present
        score = tl.load(prediction + (label.to(tl.int64) + 4) * channel_stride, inside).to(best.dtype)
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
def _describe(prediction, scores, best_classes, offset, source, classes, channel_stride, anchor_stride) -> tuple:
    """The anchor, class, score and corners of an image's candidates `source`; its first candidate is at `offset`."""
    if best_classes is None:
        anchor, label = source // classes, source % classes
    else:
        anchor, label = source, tl.load(best_classes + offset + source)
    box = load_boxes(prediction + anchor * anchor_stride, channel_stride, "cxcywh", scores.dtype.element_ty)
    return anchor, label, tl.load(scores + offset + source), (box.x1, box.y1, box.x2, box.y2)


@triton.jit(do_not_specialize=["count", "length", "classes", *_STRIDES], do_not_specialize_on_alignment=["prediction"])
def _candidates_kernel(
    prediction, scores, best_classes, order, buffers, count, length, classes,
    image_stride, channel_stride, anchor_stride,
) -> None:  # fmt: skip
    image, first = list_and_start(length, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    source = tl.load(order + image * count + rank, rank < length, 0)
    prediction += image * image_stride
    _, label, score, corners = _describe(
        prediction, scores, best_classes, image * count, source, classes, channel_stride, anchor_stride
    )
    source = tl.where(score > float("-inf"), source, -1)
    store_candidates(buffers, image, length, rank, source, label, corners, rank < length, False)
    if first == 0:
        pad_candidates(buffers, image, length)


@triton.jit(
    do_not_specialize=["count", "limit", "classes", "extra", *_STRIDES], do_not_specialize_on_alignment=["prediction"]
)
def _rows_kernel(
    prediction, scores, best_classes, kept, out_rows, out_anchors, count, limit, classes, extra,
    image_stride, channel_stride, anchor_stride,
) -> None:  # fmt: skip
    image, first = list_and_start(limit, BLOCK)
    rank = first + tl.arange(0, BLOCK)
    row, wanted = image * limit + rank, rank < limit
    source = tl.load(kept + row, wanted, -1)
    found = source >= 0
    prediction += image * image_stride
    anchor, label, score, corners = _describe(
        prediction, scores, best_classes, image * count, tl.maximum(source, 0), classes, channel_stride, anchor_stride
    )
    tl.store(out_anchors + row, tl.where(found, anchor, -1), wanted)
    out_rows += row * (6 + extra)
    for i in tl.static_range(4):
        tl.store(out_rows + i, tl.where(found, corners[i], 0), wanted)
    tl.store(out_rows + 4, tl.where(found, score, 0), wanted)
    tl.store(out_rows + 5, tl.where(found, label, 0), wanted)
    start = 0
    while start < extra:
        channel = start + tl.arange(0, CHANNELS)[None, :]
        at = (anchor * anchor_stride)[:, None] + (channel.to(tl.int64) + 4 + classes) * channel_stride
        values = tl.load(prediction + at, found[:, None] & (channel < extra), 0)
        tl.store(out_rows[:, None] + 6 + channel, values, wanted[:, None] & (channel < extra))
        start += CHANNELS


def yolo_detections(
    prediction: Tensor,
    allowed: Tensor | None,
    classes: int,
    conf_threshold: float,
    iou_threshold: float,
    agnostic: bool,
    multi_label: bool,
    max_candidates: int,
    limit: int,
) -> tuple[Tensor, Tensor, Tensor]:
    images, channels, anchors = prediction.shape
    count, extra, strides = anchors * classes if multi_label else anchors, channels - 4 - classes, prediction.stride()
    rows = prediction.new_empty(images, limit, 6 + extra, dtype=compute_dtype(prediction))
    kept_anchors = prediction.new_empty(images, limit, dtype=torch.int64)
    if kept_anchors.numel() == 0:
        return rows, kept_anchors, kept_anchors.new_zeros(images)

    scores = rows.new_empty(images, count)
    best_classes = None if multi_label else rows.new_empty(images, count, dtype=torch.int32)
    allowed = None if allowed is None else allowed.contiguous()
    _score_kernel[list_grid(images, anchors, BLOCK.value)](
        prediction, allowed, scores, best_classes, anchors, classes, conf_threshold, *strides
    )
    scored, length = (prediction, scores, best_classes), min(count, max_candidates)
    candidates = empty_candidates(rows, images, length, None if agnostic else torch.int64)
    _candidates_kernel[list_grid(images, length, BLOCK.value)](
        *scored, descending_order(scores), candidates.buffers, count, length, classes, *strides, enable_fp_fusion=False
    )
    kept, counts = suppress(candidates, iou_threshold, limit)
    _rows_kernel[list_grid(images, limit, BLOCK.value)](
        *scored, kept, rows, kept_anchors, count, limit, classes, extra, *strides, enable_fp_fusion=False
    )
    return rows, kept_anchors, counts
