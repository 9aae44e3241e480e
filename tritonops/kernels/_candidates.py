"""The input of the greedy core: each image's boxes in the order of their scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._ranking import count_ranks, sorted_order, widen_scores
from tritonops.kernels._suppression import FIELDS, store_boxes

TILE = tl.constexpr(512)  # the core resolves this many candidates at once


class Candidates(NamedTuple):
    """Rows are padded to whole tiles, so the core loads without masks. It uses them up."""

    length: int
    table: Tensor  # [B, FIELDS, pitch], as `store_boxes` writes it
    labels: Tensor | None  # [B, pitch]
    sources: Tensor  # [B, pitch] int32: the index to report, or -1 for padding and for boxes that take no part
    suppressed: Tensor  # [B, pitch] int32: zeros


def empty_candidates(like: Tensor, images: int, count: int, label_type: torch.dtype | None = None) -> Candidates:
    pitch = triton.cdiv(count, TILE.value) * TILE.value
    return Candidates(
        count,
        like.new_empty(images, FIELDS.value, pitch, dtype=compute_dtype(like)),
        None if label_type is None else like.new_empty(images, pitch, dtype=label_type),
        like.new_empty(images, pitch, dtype=torch.int32),
        like.new_empty(images, pitch, dtype=torch.int32),
    )


@triton.jit
def store_candidates(buffers, image, count, rank, source, label, x1, y1, x2, y2, mask) -> None:
    """Fills the slots `rank` of `buffers`, which are the tensors of a `Candidates`."""
    table, labels, sources, suppressed = buffers
    pitch = tl.cdiv(count, TILE).to(tl.int64) * TILE
    store_boxes(table + image * FIELDS * pitch + rank, pitch, x1, y1, x2, y2, mask)
    slot = image * pitch + rank
    if labels is not None:
        tl.store(labels + slot, label, mask)
    tl.store(sources + slot, source, mask)
    tl.store(suppressed + slot, 0, mask)


@triton.jit
def pad_candidates(buffers, image, count) -> None:
    """Fills the slots past `count`. One program of each image calls it."""
    rank = count // TILE * TILE + tl.arange(0, TILE)
    zero = tl.zeros((TILE,), buffers[0].dtype.element_ty)
    padding = (rank >= count) & (rank < tl.cdiv(count, TILE) * TILE)
    store_candidates(buffers, image, count, rank, -1, 0, zero, zero, zero, zero, padding)


@triton.jit(
    do_not_specialize=[
        *("count", "filtering", "box_image", "box_row", "box_column"),
        *("score_image", "score_row", "label_image", "label_row"),
    ],
    do_not_specialize_on_alignment=["boxes", "scores", "idxs"],
)
def _sort_kernel(
    boxes, scores, idxs, order, buffers, count, filtering, score_threshold: tl.float64,
    box_image, box_row, box_column, score_image, score_row, label_image, label_row, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Moves ROWS boxes to their ranks: gathered if `order` is given, scattered by counting if not."""
    programs = tl.cdiv(count, ROWS)
    image, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * ROWS
    rows = first + tl.arange(0, ROWS)
    present = rows < count
    scores += image * score_image
    if order is None:
        source, rank = rows.to(tl.int64), count_ranks(scores, score_row, count, first, ROWS, 256)
    else:
        source, rank = tl.load(order + image * count + rows, present, 0), rows

    dtype: tl.constexpr = buffers[0].dtype.element_ty
    corner, step = boxes + image * box_image + source * box_row, box_column.to(tl.int64)
    x1, y1 = tl.load(corner, present).to(dtype), tl.load(corner + step, present).to(dtype)
    x2, y2 = tl.load(corner + 2 * step, present).to(dtype), tl.load(corner + 3 * step, present).to(dtype)
    label = 0 if idxs is None else tl.load(idxs + image * label_image + source * label_row, present)
    score = widen_scores(tl.load(scores + source * score_row, present))
    passes = (filtering == 0) | (score > tl.full((), score_threshold, tl.float64).to(score.dtype))
    store_candidates(buffers, image, count, rank, tl.where(passes, source, -1), label, x1, y1, x2, y2, present)
    if first == 0:
        pad_candidates(buffers, image, count)


def sorted_candidates(boxes: Tensor, scores: Tensor, idxs: Tensor | None, score_threshold: float | None) -> Candidates:
    """Candidates from `boxes` [B, N, 4], `scores` [B, N] and `idxs` [B, N], none of them empty."""
    images, count = scores.shape
    label_type = None if idxs is None else torch.float64 if idxs.is_floating_point() else torch.int64
    candidates = empty_candidates(boxes, images, count, label_type)
    order = sorted_order(scores)
    rows = 32 if order is None else 128
    _sort_kernel[(images * triton.cdiv(count, rows),)](
        boxes, scores, idxs, order, candidates[1:], count, int(score_threshold is not None), score_threshold or 0.0,
        *boxes.stride(), *scores.stride(), *((0, 0) if idxs is None else idxs.stride()),
        ROWS=rows, enable_fp_fusion=False,
    )  # fmt: skip
    return candidates
