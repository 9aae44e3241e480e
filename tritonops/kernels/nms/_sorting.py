"""From a caller's boxes, scores and labels to the greedy core's candidates."""

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_corners
from tritonops.kernels.common import ranking
from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.ranking import count_ranks, load_scores
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.nms._candidates import numbers_in, pad_candidates, rectangles_of, slots_of, store_slots
from tritonops.kernels.nms._greedy import Plan
from tritonops.kernels.nms._labels import label_codes
from tritonops.kernels.nms._rotated_suppression import rotated_entries
from tritonops.kernels.nms._suppression import upright_entries

GATHERED = 256


@triton.jit
def load_candidates(
    workspace, boxes, scores, idxs, image, index, mask, length, sharing, unordered, filtering, score_threshold,
    INCLUSIVE: tl.constexpr, ROTATED_FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tuple[tl.tensor, ...]]:  # fmt: skip
    """What `store_slots` takes. Each image of `boxes` serves `sharing` consecutive rows of `scores` and `idxs`.

    A caller that makes the comparisons itself, as `mask_nms` does, has no boxes.
    """
    DTYPE: tl.constexpr = workspace.dtype.element_ty
    if boxes is None:
        zero = tl.zeros(index.shape, DTYPE)
        entries = zero, zero, zero, zero, zero
    else:
        at = boxes.data + image // sharing * boxes.batch_stride + index * boxes.row_stride
        if ROTATED_FORMAT is not None:
            entries = rotated_entries(
                at, boxes.column_stride, mask, index, rectangles_of(workspace, length), ROTATED_FORMAT, DTYPE
            )
        else:
            entries = upright_entries(load_corners(at, boxes.column_stride, mask, unordered, DTYPE), INCLUSIVE)
    if idxs is None:
        label = tl.zeros_like(index)
    else:
        label = label_codes(tl.load(idxs.data + image * idxs.row_stride + index * idxs.column_stride, mask, 0), index)
    score = load_scores(scores, image, index, mask)
    passes = (filtering == 0) | (score > rounded(score_threshold, score.dtype))
    return tl.where(passes, index, -1), label, entries


@kernel()
def _sort_kernel(
    workspace, boxes, scores, idxs, order, count, length, sharing, unordered, filtering, score_threshold: tl.float64,
    DTYPE: tl.constexpr, INCLUSIVE: tl.constexpr, ROTATED_FORMAT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the best `length` of `count` boxes to their ranks: gathered by `order`, or without it by counting."""
    workspace = numbers_in(workspace, DTYPE)
    image, first = list_and_start(count if order is None else length, BLOCK)
    rows = first + tl.arange(0, BLOCK)
    if order is None:
        index, rank = rows.to(tl.int64), count_ranks(scores, image, count, first)
    else:
        index, rank = tl.load(order + image * count + rows, rows < length, 0), rows
    wanted = (rows < count) & (rank < length)
    source, label, entries = load_candidates(
        workspace, boxes, scores, idxs, image, index, wanted, length, sharing, unordered, filtering, score_threshold,
        INCLUSIVE, ROTATED_FORMAT,
    )  # fmt: skip
    slots = slots_of(workspace, image, length)
    store_slots(slots, rank, source, label, entries, wanted)
    if first == 0:
        pad_candidates(slots, length)


def sort_candidates(
    plan: Plan,
    boxes: Matrices | None,
    scores: Matrix,
    idxs: Matrix | None,
    count: int,
    sharing: int,
    score_threshold: float | None,
    order: Tensor | None = None,
) -> None:
    """Fills the plan's slots with the best of `count` boxes. If the caller has their `order`, it passes it."""
    workspace, images, length = plan[:3]
    inclusive, unordered, rotated_format = plan.geometry
    if order is None and not ranking.worth_counting(images, count):
        order = ranking.descending_order(scores, images, count)
    moved, block = (count, ranking.ROWS.value) if order is None else (length, GATHERED)
    _sort_kernel.launch(
        list_grid(images, moved, block), workspace, boxes, scores, idxs, order, count, length, sharing, int(unordered),
        int(score_threshold is not None), score_threshold or 0.0, plan.dtype, inclusive, rotated_format, block,
    )  # fmt: skip
