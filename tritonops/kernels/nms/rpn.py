"""Proposals from a feature pyramid.

One sort of all logits serves every level: a level's top-k are its first k entries in that order, and picking them out
leaves them in the order that NMS wants. Only they are decoded.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import all_finite, exp, maximum, minimum, next_power_of_2, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.ranking import descending_order, load_scores
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.nms._candidates import numbers_in, pad_candidates, slots_of, store_candidates
from tritonops.kernels.nms._greedy import empty_results, make_plan, suppress
from tritonops.kernels.nms._proposal_outputs import gather_kept, store_decoded

BLOCK = tl.constexpr(512)
MAX_LOG_GROWTH = tl.constexpr(math.log(1000 / 16))


@triton.jit
def _sorted_anchors(order, borders, count, image, first) -> tuple[tl.tensor, tl.tensor]:
    """The index and level of a block of anchors in `order`. Past the end, the level is -1."""
    rank = first + tl.arange(0, BLOCK)
    anchor = tl.load(order + image * count + rank, rank < count, -1)
    level = tl.full((BLOCK,), -1, tl.int32)
    for i in tl.static_range(len(borders)):
        level = tl.where(anchor >= borders[i], i, level)
    return anchor, level


@kernel()
def _tally_kernel(order, tallies, borders, count, LEVELS: tl.constexpr) -> None:
    """How many anchors of each level a block of `order` holds."""
    image, first = list_and_start(count, BLOCK)
    _, level = _sorted_anchors(order, borders, count, image, first)
    levels = tl.arange(0, LEVELS)
    tally = tl.sum(tl.where(level[None, :] == levels[:, None], 1.0, 0.0), 1).to(tl.int32)
    tl.store(tallies + tl.program_id(0).to(tl.int64) * LEVELS + levels, tally)


@triton.jit
def _decode_axis(low, high, shift, log_growth, extent) -> tuple[tl.tensor, tl.tensor]:
    size = high - low
    centre = shift * size + (low + 0.5 * size)
    half = 0.5 * (exp(minimum(log_growth, rounded(MAX_LOG_GROWTH, log_growth.dtype))) * size)
    return minimum(maximum(centre - half, 0.0), extent), minimum(maximum(centre + half, 0.0), extent)


@kernel(threads=256, all_registers=True)
def _rpn_kernel(
    workspace, decoded, order, tallies, objectness, deltas, anchors, image_sizes, borders, count, length, top,
    score_threshold: tl.float64, min_size: tl.float64, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Decodes the anchors in a block of `order` that are among their level's best `top`."""
    DTYPE: tl.constexpr = decoded.dtype.element_ty
    image, first = list_and_start(count, BLOCK)
    slots = slots_of(numbers_in(workspace, DTYPE), image, length)
    if first == 0:
        pad_candidates(slots, length)
    levels = tl.arange(0, LEVELS)
    tallies += image * tl.cdiv(count, BLOCK) * LEVELS
    before = tl.zeros((LEVELS,), tl.int32)
    start = 0
    while start < first // BLOCK:
        blocks = start + tl.arange(0, 256)[:, None]
        before += tl.sum(tl.load(tallies + blocks * LEVELS + levels, blocks < first // BLOCK, 0), 0)
        start += 256
    if tl.sum((before < top) * tl.load(tallies + first // BLOCK * LEVELS + levels)) == 0:
        return

    anchor, level = _sorted_anchors(order, borders, count, image, first)
    member = (level[None, :] == levels[:, None]).to(tl.int32)
    chosen = tl.sum(tl.where(before[:, None] + tl.cumsum(member, 1) <= top, member, 0), 0)
    rank = tl.sum(tl.minimum(before, top)) + tl.cumsum(chosen, 0) - 1
    wanted = chosen != 0

    logit = load_scores(objectness, image, anchor, wanted).to(tl.float64)
    at = deltas.data + image * deltas.batch_stride + anchor * deltas.row_stride
    delta = load_four(at, deltas.column_stride, wanted, DTYPE)
    box = load_four(anchors.data + anchor * anchors.row_stride, anchors.column_stride, wanted, DTYPE)
    size = image_sizes.data + image * image_sizes.row_stride
    x1, x2 = _decode_axis(box[0], box[2], delta[0], delta[2], tl.load(size + image_sizes.column_stride).to(DTYPE))
    y1, y2 = _decode_axis(box[1], box[3], delta[1], delta[3], tl.load(size).to(DTYPE))
    corners, score = (x1, y1, x2, y2), (1 / (1 + exp(-logit))).to(DTYPE)
    large = (x2 - x1 >= rounded(min_size, x1.dtype)) & (y2 - y1 >= rounded(min_size, x1.dtype))
    sound = all_finite((logit,)) & all_finite(delta) & all_finite(corners)
    source = tl.where(sound & large & (score >= rounded(score_threshold, score.dtype)), rank, -1)
    store_decoded(decoded, image * length + rank, corners, score, wanted)
    store_candidates(slots, rank, source, level, corners, wanted)


def rpn_proposals(
    objectness: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    image_sizes: Tensor,
    anchors_per_level: Sequence[int],
    pre_nms_top_n: int,
    post_nms_top_n: int,
    iou_threshold: float,
    score_threshold: float,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor]:
    images, count = objectness.shape
    top = min(pre_nms_top_n, count)
    length = sum(min(top, size) for size in anchors_per_level)
    decoded = objectness.new_empty(images, length, 5, dtype=compute_dtype(objectness, deltas, anchors))
    if decoded.numel() == 0:
        shape = (images, post_nms_top_n)
        return decoded.new_zeros(*shape, 4), decoded.new_zeros(shape), decoded.new_zeros(images, dtype=torch.int64)

    borders = tuple(itertools.accumulate(anchors_per_level[:-1], initial=0))
    levels, grid = next_power_of_2(len(borders)), list_grid(images, count, BLOCK.value)
    logits = Matrix(objectness, *objectness.stride())
    order = descending_order(logits, images, count, non_finite_last=True)
    tallies = objectness.new_empty(grid[0], levels, dtype=torch.int32)
    _tally_kernel.launch(grid, order, tallies, borders, count, levels)
    plan = make_plan(decoded, images, length, post_nms_top_n, True)
    _rpn_kernel.launch(
        grid, plan.workspace, decoded, order, tallies, logits, Matrices(deltas, *deltas.stride()),
        Matrix(anchors, *anchors.stride()), Matrix(image_sizes, *image_sizes.stride()), borders, count, length, top,
        score_threshold, min_size, levels,
    )  # fmt: skip
    kept, counts = empty_results(decoded, images, post_nms_top_n)
    suppress(plan, iou_threshold, kept, counts)
    return *gather_kept(decoded, kept, counts, as_rois=False), counts
