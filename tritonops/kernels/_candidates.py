"""The input of the greedy core: each image's boxes in the order of their scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels import _ranking
from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import cdiv, rounded
from tritonops.kernels._ranking import count_ranks, widen_scores
from tritonops.kernels._rotated_suppression import RECTANGLE_FIELDS, rotated_entries
from tritonops.kernels._suppression import FIELDS, store_entries, upright_entries
from tritonops.kernels.boxes import load_corners

TILE = tl.constexpr(512)  # the core resolves this many candidates at once
ROTATED = ("clockwise", "counterclockwise")  # the values of `corners` that mean (cx, cy, w, h, radians)


class Candidates(NamedTuple):
    """Rows are padded to whole tiles, so the core loads without masks. It uses them up."""

    length: int
    inclusive: bool
    table: Tensor  # [B, FIELDS, pitch], from `upright_entries` or `rotated_entries`
    labels: Tensor | None  # [B, pitch]
    sources: Tensor  # [B, pitch] int32: the index to report, or -1 for padding and for boxes that take no part
    suppressed: Tensor  # [B, pitch] int32: zeros
    rectangles: Tensor | None = None  # [N, RECTANGLE_FIELDS], if the boxes are rotated

    @property
    def buffers(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        return self.table, self.labels, self.sources, self.suppressed


def empty_candidates(
    like: Tensor, images: int, length: int, label_type: torch.dtype | None, inclusive: bool = False
) -> Candidates:
    """For a kernel to fill with `store_candidates` and `pad_candidates`."""
    pitch = cdiv(length, TILE.value) * TILE.value
    return Candidates(
        length,
        inclusive,
        like.new_empty(images, FIELDS.value, pitch, dtype=compute_dtype(like)),
        None if label_type is None else like.new_empty(images, pitch, dtype=label_type),
        like.new_empty(images, pitch, dtype=torch.int32),
        like.new_empty(images, pitch, dtype=torch.int32),
    )


@triton.jit
def store_candidates(buffers, image, length, rank, source, label, corners, mask, INCLUSIVE: tl.constexpr) -> None:
    _store_slots(buffers, image, length, rank, source, label, upright_entries(corners, INCLUSIVE), mask)


@triton.jit
def _store_slots(buffers, image, length, rank, source, label, entries, mask) -> None:
    table, labels, sources, suppressed = buffers
    pitch = tl.cdiv(length, TILE).to(tl.int64) * TILE
    store_entries(table + image * FIELDS * pitch + rank, pitch, entries, mask)
    slot = image * pitch + rank
    if labels is not None:
        tl.store(labels + slot, label, mask)
    tl.store(sources + slot, source, mask)
    tl.store(suppressed + slot, 0, mask)


@triton.jit
def pad_candidates(buffers, image, length) -> None:
    """Fills the slots past `length`. One program of each image calls it."""
    rank = length // TILE * TILE + tl.arange(0, TILE)
    zero = tl.zeros((TILE,), buffers[0].dtype.element_ty)
    padding = (rank >= length) & (rank < tl.cdiv(length, TILE) * TILE)
    store_candidates(buffers, image, length, rank, -1, 0, (zero, zero, zero, zero), padding, False)


@triton.jit(
    do_not_specialize=[
        *("count", "length", "sharing", "unordered", "filtering", "box_image", "box_row", "box_column"),
        *("score_image", "score_row", "label_image", "label_row"),
    ],
    do_not_specialize_on_alignment=["boxes", "scores", "idxs"],
)
def _sort_kernel(
    boxes, scores, idxs, order, buffers, rectangles, count, length, sharing, unordered, filtering,
    score_threshold: tl.float64, box_image, box_row, box_column, score_image, score_row, label_image, label_row,
    BLOCK: tl.constexpr, INCLUSIVE: tl.constexpr, ROTATION: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the best `length` of `count` boxes to their ranks: gathered by `order`, or without it by counting."""
    image, first = list_and_start(count if order is None else length, BLOCK)
    rows = first + tl.arange(0, BLOCK)
    scores += image * score_image
    if order is None:
        source, rank = rows.to(tl.int64), count_ranks(scores, score_row, count, first)
    else:
        source, rank = tl.load(order + image * count + rows, rows < length, 0), rows
    wanted = (rows < count) & (rank < length)

    boxes += image // sharing * box_image + source * box_row
    DTYPE: tl.constexpr = buffers[0].dtype.element_ty
    if rectangles is None:
        entries = upright_entries(load_corners(boxes, box_column, wanted, unordered, DTYPE), INCLUSIVE)
    else:
        entries = rotated_entries(boxes, box_column, wanted, source, rectangles, ROTATION, DTYPE)
    label = 0 if idxs is None else tl.load(idxs + image * label_image + source * label_row, wanted)
    score = widen_scores(tl.load(scores + source * score_row, wanted))
    passes = (filtering == 0) | (score > rounded(score_threshold, score.dtype))
    _store_slots(buffers, image, length, rank, tl.where(passes, source, -1), label, entries, wanted)
    if first == 0:
        pad_candidates(buffers, image, length)


def sorted_candidates(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    score_threshold: float | None,
    corners: str = "plain",
    top: int | None = None,
) -> Candidates:
    """The best `top` candidates for each row of `scores` and `idxs` [B, N], which mustn't be empty.

    `boxes` is [B / sharing, N, 4]: that many consecutive rows have the same boxes. Rotated boxes are [1, N, 5].
    """
    images, count = scores.shape
    length = min(count, top or count)
    label_type = None if idxs is None else torch.float64 if idxs.is_floating_point() else torch.int64
    candidates = empty_candidates(boxes, images, length, label_type, corners == "inclusive")
    rotation = corners if corners in ROTATED else None
    if rotation:
        candidates = candidates._replace(rectangles=boxes.new_empty(count, RECTANGLE_FIELDS.value, dtype=torch.float64))
    if _ranking.worth_counting(scores):
        order, moved, block = None, count, _ranking.ROWS.value
    else:
        order, moved, block = _ranking.descending_order(scores), length, 256
    _sort_kernel[list_grid(images, moved, block)](
        boxes, scores, idxs, order, candidates.buffers, candidates.rectangles, count, length, images // len(boxes),
        int(corners == "unordered"), int(score_threshold is not None), score_threshold or 0.0,
        *boxes.stride(), *scores.stride(), *((0, 0) if idxs is None else idxs.stride()),
        block, candidates.inclusive, rotation, enable_fp_fusion=False,
    )  # fmt: skip
    return candidates
