"""MXNet's RPN layer. Every anchor is decoded before the top-k, because a box that is too small changes its score."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import all_finite, divide, exp, maximum, minimum, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.ranking import empty_keys, order_of_keys, score_keys, worth_counting
from tritonops.kernels.common.views import Maps, Matrices, Matrix
from tritonops.kernels.nms._greedy import Geometry, empty_results, make_plan, suppress
from tritonops.kernels.nms._proposal_outputs import gather_kept, store_decoded
from tritonops.kernels.nms._sorting import sort_candidates

BLOCK = tl.constexpr(256)


@triton.jit
def _pick(values, index) -> tl.tensor:
    """`values[index]` for a tuple of float32 arguments, which unlike a tensor needs no copy to the device."""
    result = tl.zeros(index.shape, tl.float32)
    for i in tl.static_range(len(values)):
        result = tl.where(index == i, values[i], result)
    return result


@triton.jit
def _decode_axis(cell, stride, size, extent, first, second, IOU_LOSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two ends of a side, clamped to the image, from the deltas of that axis."""
    centre = (stride - 1) * 0.5 + cell.to(stride.dtype) * stride
    if IOU_LOSS:
        low, high = centre - (size - 1) * 0.5 + first, centre + (size - 1) * 0.5 + second
    else:
        centre, half = first * size + centre, (exp(second) * size - 1) * 0.5
        low, high = centre - half, centre + half
    return maximum(minimum(low, extent - 1), 0.0), maximum(minimum(high, extent - 1), 0.0)


@triton.jit
def _cell_of(maps, image, channel, y, x) -> tl.tensor:
    return maps.data + image * maps.image_stride + channel * maps.channel_stride + y * maps.y_stride + x * maps.x_stride


@kernel()
def _proposal_kernel(
    decoded, keys, cls_prob, bbox_pred, im_info, widths, heights, rows, columns, feature_stride, min_size: tl.float64,
    IOU_LOSS: tl.constexpr,
) -> None:  # fmt: skip
    """Decodes and scores candidate (y * columns + x) * anchors + anchor. Lanes run along x, as the maps do."""
    DTYPE: tl.constexpr = decoded.dtype.element_ty
    ANCHORS: tl.constexpr = len(widths)
    cells = rows * columns
    image, first = list_and_start(cells * ANCHORS, BLOCK)
    position = first + tl.arange(0, BLOCK)
    present = position < cells * ANCHORS
    anchor, cell = (position // cells).to(tl.int64), position % cells
    y, x = (cell // columns).to(tl.int64), (cell % columns).to(tl.int64)

    score = tl.load(_cell_of(cls_prob, image, anchor + ANCHORS, y, x), present).to(DTYPE)
    deltas = load_four(_cell_of(bbox_pred, image, 4 * anchor, y, x), bbox_pred.channel_stride, present, DTYPE)
    info, step = im_info.data + image * im_info.row_stride, im_info.column_stride.to(tl.int64)
    height, width = tl.load(info).to(DTYPE), tl.load(info + step).to(DTYPE)
    least = rounded(min_size, score.dtype) * tl.load(info + 2 * step).to(DTYPE)

    stride = feature_stride.to(DTYPE)
    x1, x2 = _decode_axis(x, stride, _pick(widths, anchor).to(DTYPE), width, deltas[0], deltas[2], IOU_LOSS)
    y1, y2 = _decode_axis(y, stride, _pick(heights, anchor).to(DTYPE), height, deltas[1], deltas[3], IOU_LOSS)
    outside = ((x + 1).to(DTYPE) > divide(width, stride)) | ((y + 1).to(DTYPE) > divide(height, stride))
    small = (x2 - x1 + 1 < least) | (y2 - y1 + 1 < least)
    growth = tl.where(small, least * 0.5, 0)
    corners = (x1 - growth, y1 - growth, x2 + growth, y2 + growth)
    sound = all_finite((score,)) & all_finite(deltas) & all_finite(corners)
    score = tl.where(sound, tl.where(outside | small, -1, score), float("-inf"))
    candidate = (image * cells + cell) * ANCHORS + anchor
    store_decoded(decoded, candidate, corners, score, present)
    if keys is not None:
        tl.store(keys + candidate, score_keys(score), present)


@functools.lru_cache(64)
def _anchor_sides(stride: int, scales: tuple[float, ...], ratios: tuple[float, ...]) -> list[tuple[float, ...]]:
    """All widths, and all heights, rounded as MXNet's float32 code rounds them."""
    single, sides = np.float32, []
    for ratio in map(single, ratios):
        width = np.floor(np.sqrt(np.floor(single(stride**2) / ratio)) + single(0.5))
        height = np.floor(width * ratio + single(0.5))
        sides += [(float(width * scale), float(height * scale)) for scale in map(single, scales)]
    return list(zip(*sides, strict=True))


def multi_proposal(
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Tensor,
    scales: Sequence[float],
    ratios: Sequence[float],
    feature_stride: int,
    min_size: float,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    iou_loss: bool,
) -> tuple[Tensor, Tensor]:
    images, _, rows, columns = cls_prob.shape
    widths, heights = _anchor_sides(feature_stride, tuple(scales), tuple(ratios))
    count = rows * columns * len(widths)
    decoded = cls_prob.new_empty(images, count, 5, dtype=compute_dtype(cls_prob, bbox_pred))
    if images == 0:
        return decoded.new_empty(0, 5), decoded.new_empty(0, 1)
    keys = None if worth_counting(images, count) else empty_keys(decoded, images, count, decoded.dtype)
    _proposal_kernel.launch(
        list_grid(images, count, BLOCK.value), decoded, keys, Maps(cls_prob, *cls_prob.stride()),
        Maps(bbox_pred, *bbox_pred.stride()), Matrix(im_info, *im_info.stride()), widths, heights, rows, columns,
        feature_stride, min_size, iou_loss,
    )  # fmt: skip
    order = None if keys is None else order_of_keys(keys)
    plan = make_plan(decoded, images, min(count, pre_nms_top_n), post_nms_top_n, False, Geometry(inclusive=True))
    boxes, scores = Matrices(decoded, 5 * count, 5, 1), Matrix(decoded.select(2, 4), 5 * count, 5)
    sort_candidates(plan, boxes, scores, None, count, 1, -math.inf, order)
    kept, counts = empty_results(decoded, images, post_nms_top_n)
    suppress(plan, iou_threshold, kept, counts)
    return gather_kept(decoded, kept, counts, as_rois=True)
