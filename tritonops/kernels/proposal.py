"""MXNet's RPN layer. Every anchor is decoded before the top-k, because a box that is too small changes its score."""

import functools
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._candidates import sorted_candidates
from tritonops.kernels._gather import gather_kept, store_decoded
from tritonops.kernels._greedy import suppress
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import all_finite, divide, exp, maximum, minimum, rounded
from tritonops.kernels.boxes import load_four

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


@triton.jit(
    do_not_specialize=[
        *("rows", "columns", "feature_stride", "info_image", "info_column"),
        *("score_image", "score_channel", "score_row", "score_column"),
        *("delta_image", "delta_channel", "delta_row", "delta_column"),
    ],
    do_not_specialize_on_alignment=["cls_prob", "bbox_pred", "im_info"],
)
def _proposal_kernel(
    cls_prob, bbox_pred, im_info, decoded, widths, heights, rows, columns, feature_stride, min_size: tl.float64,
    score_image, score_channel, score_row, score_column, delta_image, delta_channel, delta_row, delta_column,
    info_image, info_column, IOU_LOSS: tl.constexpr,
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

    cls_prob += image * score_image + (anchor + ANCHORS) * score_channel + y * score_row + x * score_column
    bbox_pred += image * delta_image + 4 * anchor * delta_channel + y * delta_row + x * delta_column
    score, deltas = tl.load(cls_prob, present).to(DTYPE), load_four(bbox_pred, delta_channel, present, DTYPE)
    im_info += image * info_image
    height, width = tl.load(im_info).to(DTYPE), tl.load(im_info + info_column).to(DTYPE)
    least = rounded(min_size, score.dtype) * tl.load(im_info + 2 * info_column.to(tl.int64)).to(DTYPE)

    stride = feature_stride.to(DTYPE)
    x1, x2 = _decode_axis(x, stride, _pick(widths, anchor).to(DTYPE), width, deltas[0], deltas[2], IOU_LOSS)
    y1, y2 = _decode_axis(y, stride, _pick(heights, anchor).to(DTYPE), height, deltas[1], deltas[3], IOU_LOSS)
    outside = ((x + 1).to(DTYPE) > divide(width, stride)) | ((y + 1).to(DTYPE) > divide(height, stride))
    small = (x2 - x1 + 1 < least) | (y2 - y1 + 1 < least)
    growth = tl.where(small, least * 0.5, 0)
    corners = (x1 - growth, y1 - growth, x2 + growth, y2 + growth)
    sound = all_finite((score,)) & all_finite(deltas) & all_finite(corners)
    score = tl.where(sound, tl.where(outside | small, -1, score), float("-inf"))
    store_decoded(decoded, (image * cells + cell) * ANCHORS + anchor, corners, score, present)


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
    threshold: float,
    iou_loss: bool,
) -> tuple[Tensor, Tensor]:
    images, _, rows, columns = cls_prob.shape
    widths, heights = _anchor_sides(feature_stride, tuple(scales), tuple(ratios))
    count = rows * columns * len(widths)
    decoded = cls_prob.new_empty(images, count, 5, dtype=compute_dtype(cls_prob, bbox_pred))
    if images == 0:
        return decoded.new_empty(0, 5), decoded.new_empty(0, 1)
    _proposal_kernel[list_grid(images, count, BLOCK.value)](
        cls_prob, bbox_pred, im_info, decoded, widths, heights, rows, columns, feature_stride, min_size,
        *cls_prob.stride(), *bbox_pred.stride(), *im_info.stride(), iou_loss, enable_fp_fusion=False,
    )  # fmt: skip
    candidates = sorted_candidates(decoded[..., :4], decoded[..., 4], None, float("-inf"), "inclusive", pre_nms_top_n)
    return gather_kept(decoded, *suppress(candidates, threshold, post_nms_top_n), as_rois=True)
