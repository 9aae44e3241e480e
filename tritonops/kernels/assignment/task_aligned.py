"""Task-aligned assignment. An object's program passes over the anchors, and measures only the blocks that reach it.

1. `choose_kernel`: each object claims its best anchors, and bids its overlap for all inside it.
2. `settle_kernel`: each anchor goes to its only claimant, or else to the highest bidder.
3. `choose_kernel` again, only with `topk2`: each object keeps its best.
4. `write_kernel`: the results.

Programs meet only in integer atomics, whose order doesn't matter, so the results repeat.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.assignment._task_metric import (
    Scene,
    is_inside,
    load_box,
    load_label,
    measure,
    region_of,
    shape_of,
)
from tritonops.kernels.common.arithmetic import INFINITY, all_finite, next_power_of_2, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices, Matrix

STRETCH = tl.constexpr(4)  # the blocks that an object tests at once
BLOCK, CLASSES = tl.constexpr(128), tl.constexpr(16)  # the anchors, and the scores of each, that are handled at once
LAST, NO_ANCHOR = tl.constexpr(2**31 - 1), tl.constexpr(2**30)


class Ledger(NamedTuple):
    """One image's part of the workspace, in int64 that start at 0. Floats are float64's bits."""

    claims: Any  # of each anchor: 2**32 + the object, summed over its claimants
    bids: Any  # the greatest of (overlap in float32, LAST - object)
    owners: Any  # the object + 1, once it is final
    overlaps: Any
    ranks: Any
    peak_overlaps: Any  # of each object
    peak_metrics: Any


@triton.jit
def _ledger(workspace, scene, image) -> Ledger:
    anchors, objects = scene.anchors.to(tl.int64), scene.objects.to(tl.int64)
    first = workspace + image * (5 * anchors + 2 * objects)
    peaks = first + 5 * anchors
    return Ledger(
        first, first + anchors, first + 2 * anchors, first + 3 * anchors, first + 4 * anchors, peaks, peaks + objects
    )


@triton.jit
def _bits(value) -> tl.tensor:
    return value.to(tl.float64).to(tl.int64, bitcast=True)


@triton.jit
def _load_number(at, mask, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(at, mask, 0).to(tl.float64, bitcast=True).to(DTYPE)


@triton.jit
def _blocks_reached(scene, region, first) -> tl.tensor:
    """A bit for each of the STRETCH blocks from anchor `first` that has an anchor inside."""
    block = tl.arange(0, STRETCH)[:, None]
    inside = is_inside(scene, region, first + block * BLOCK + tl.arange(0, BLOCK)[None, :])
    return tl.sum(tl.max(inside.to(tl.int32), 1) << tl.arange(0, STRETCH))


@triton.jit
def _no_best(count, SLOTS: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The ranks and anchors of `count` empty slots. The spare ones hold what nothing can beat."""
    slot = tl.arange(0, SLOTS)
    return tl.where(slot < count, -INFINITY, INFINITY).to(DTYPE), NO_ANCHOR + slot


@triton.jit
def _keep_best(best, rank, anchor) -> tuple[tl.tensor, tl.tensor]:
    """While a newcomer beats the worst that is kept, the best newcomer replaces it. Anchors come in rising order."""
    ranks, anchors = best
    worst, top = tl.min(ranks), tl.max(rank)
    while top > worst:
        entering = tl.min(tl.where(rank == top, anchor, LAST))
        leaving = anchors == tl.max(tl.where(ranks == worst, anchors, -1))
        ranks, anchors = tl.where(leaving, top, ranks), tl.where(leaving, entering, anchors)
        rank = tl.where(anchor == entering, -INFINITY, rank)
        worst, top = tl.min(ranks), tl.max(rank)
    return ranks, anchors


@kernel(threads=32)
def choose_kernel(
    workspace, scene, topk, trimming, alpha: tl.float64, beta: tl.float64, min_side: tl.float64,
    small_side: tl.float64, DTYPE: tl.constexpr, ROTATED: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """When `trimming`, it is the third step: the choice is among the anchors that were settled on this object."""
    image, index = (tl.program_id(0) // scene.objects).to(tl.int64), tl.program_id(0) % scene.objects
    label, known = load_label(scene, image, index)
    flag = tl.load(scene.mask.data + image * scene.mask.row_stride + index.to(tl.int64) * scene.mask.column_stride)
    truth = load_box(scene.truths, image, index, None, ROTATED, DTYPE)
    if not (known & (flag != 0) & all_finite(truth)):
        return
    ledger, region = (
        _ledger(workspace, scene, image),
        region_of(truth, rounded(min_side, DTYPE), rounded(small_side, DTYPE)),
    )
    shape, exponents = shape_of(truth), (rounded(alpha, DTYPE), rounded(beta, DTYPE))

    best, first = _no_best(topk, SLOTS, DTYPE), 0
    while first < scene.anchors:
        reached, start = _blocks_reached(scene, region, first), first
        while reached != 0:
            if reached & 1 != 0:
                anchor = start + tl.arange(0, BLOCK)
                inside = is_inside(scene, region, anchor)
                if trimming != 0:
                    own = tl.load(ledger.claims + anchor, inside, 0) == index + 1
                    rank = tl.where(own, _load_number(ledger.ranks + anchor, own, DTYPE), -INFINITY)
                else:
                    overlap, rank = measure(scene, image, anchor, inside, shape, label, exponents[0], exponents[1])
                    bid = overlap.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 32 | (LAST - index)
                    tl.atomic_max(ledger.bids + anchor, bid, inside, sem="relaxed")
                best = _keep_best(best, rank, anchor)
            reached, start = reached >> 1, start + BLOCK
        first += STRETCH * BLOCK

    ranks, anchors = best
    chosen = anchors < NO_ANCHOR
    if trimming != 0:
        _award(
            ledger, anchors, chosen, index + 0 * anchors, _load_number(ledger.overlaps + anchors, chosen, DTYPE), ranks
        )
    else:
        tl.atomic_add(ledger.claims + anchors, index.to(tl.int64) + 2**32, chosen, sem="relaxed")


@triton.jit
def _award(ledger, anchor, mask, owner, overlap, rank) -> None:
    """The bits of numbers that aren't negative have their order."""
    tl.store(ledger.owners + anchor, owner + 1, mask)
    tl.atomic_max(ledger.peak_overlaps + owner, _bits(overlap), mask, sem="relaxed")
    tl.atomic_max(ledger.peak_metrics + owner, _bits(tl.exp(rank)), mask, sem="relaxed")


@kernel(threads=BLOCK.value)
def settle_kernel(
    workspace, scene, final, alpha: tl.float64, beta: tl.float64, DTYPE: tl.constexpr, ROTATED: tl.constexpr
) -> None:
    """Measures each anchor against its object. Unless that is `final`, its object + 1 replaces its claims."""
    image, first = list_and_start(scene.anchors, BLOCK)
    ledger, anchor = _ledger(workspace, scene, image), first + tl.arange(0, BLOCK)
    claims = tl.load(ledger.claims + anchor, anchor < scene.anchors, 0)
    claimed = claims != 0
    bidder = LAST - tl.load(ledger.bids + anchor, claimed, LAST).to(tl.int32)
    owner = tl.where(claims >> 32 > 1, bidder, claims.to(tl.int32))
    truth, label = load_box(scene.truths, image, owner, None, ROTATED, DTYPE), load_label(scene, image, owner)[0]
    shape = shape_of(truth)
    overlap, rank = measure(scene, image, anchor, claimed, shape, label, rounded(alpha, DTYPE), rounded(beta, DTYPE))
    tl.store(ledger.overlaps + anchor, _bits(overlap), claimed)
    tl.store(ledger.ranks + anchor, _bits(rank), claimed)
    if final != 0:
        _award(ledger, anchor, claimed, owner, overlap, rank)
    else:
        tl.store(ledger.claims + anchor, owner + 1, claimed)


@kernel(threads=BLOCK.value, aligned=["scene.classes"])
def write_kernel(
    out_labels, out_boxes, out_scores, out_foreground, out_owners, workspace, scene, eps: tl.float64,
    ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out_scores.dtype.element_ty
    image, first = list_and_start(scene.anchors, BLOCK)
    ledger, anchor = _ledger(workspace, scene, image), first + tl.arange(0, BLOCK)
    present, row = anchor < scene.anchors, image * scene.anchors + anchor
    owner = tl.load(ledger.owners + anchor, present, 0) - 1
    foreground, owner = owner >= 0, tl.maximum(owner, 0)
    truth, label = load_box(scene.truths, image, owner, None, ROTATED, DTYPE), load_label(scene, image, owner)[0]
    tl.store(out_labels + row, label, present)
    tl.store(out_foreground + row, foreground, present)
    tl.store(out_owners + row, owner, present)
    for i in tl.static_range(len(truth)):
        tl.store(out_boxes + row * len(truth) + i, truth[i], present)

    metric = tl.where(foreground, tl.exp(_load_number(ledger.ranks + anchor, foreground, DTYPE)), 0)
    share = metric / (_load_number(ledger.peak_metrics + owner, foreground, DTYPE) + rounded(eps, DTYPE))
    score = tl.where(metric > 0, share * _load_number(ledger.peak_overlaps + owner, foreground, DTYPE), 0)
    start = 0
    while start < scene.classes:
        column = tl.multiple_of(start, CLASSES) + tl.arange(0, CLASSES)[None, :]
        values = tl.where(column == label[:, None], score[:, None], 0)
        tl.store(
            out_scores + row[:, None] * scene.classes + column, values, present[:, None] & (column < scene.classes)
        )
        start += CLASSES


CHOOSING, TRIMMING = 0, 1  # the two launches of `choose_kernel`


def task_aligned_assign(
    pd_scores: Tensor, pd_bboxes: Tensor, anc_points: Tensor, gt_labels: Tensor, gt_bboxes: Tensor, mask_gt: Tensor,
    topk: int, topk2: int | None, alpha: float, beta: float, min_side: float, small_side: float, eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    (images, anchors, classes), (_, objects, numbers) = pd_scores.shape, gt_bboxes.shape
    floats = pd_scores, pd_bboxes, anc_points, gt_bboxes
    has_work, wide = images * anchors * objects > 0, compute_dtype(*floats)
    new = pd_scores.new_empty if has_work else pd_scores.new_zeros
    results = (
        new(images, anchors, dtype=torch.int64),
        new(images, anchors, numbers, dtype=wide),
        new(images, anchors, classes, dtype=wide),
        new(images, anchors, dtype=torch.bool),
        new(images, anchors, dtype=torch.int64),
    )
    if not has_work:
        results[0].fill_(classes)
        return results

    workspace = pd_scores.new_zeros(images * (5 * anchors + 2 * objects), dtype=torch.int64)
    scene = Scene(
        Matrices(pd_scores, *pd_scores.stride()), Matrices(pd_bboxes, *pd_bboxes.stride()),
        Matrix(anc_points, *anc_points.stride()), Matrix(gt_labels, *gt_labels.stride()[:2]),
        Matrices(gt_bboxes, *gt_bboxes.stride()), Matrix(mask_gt, *mask_gt.stride()[:2]), anchors, objects, classes,
    )  # fmt: skip
    dtype, rotated, by_anchor = triton_dtype(*floats), numbers == 5, list_grid(images, anchors, BLOCK.value)
    choosing = alpha, beta, min_side, small_side, dtype, rotated, next_power_of_2(max(topk, topk2 or 0, 32))
    choose_kernel.launch((images * objects,), workspace, scene, topk, CHOOSING, *choosing)
    settle_kernel.launch(by_anchor, workspace, scene, int(topk2 is None), alpha, beta, dtype, rotated)
    if topk2 is not None:
        choose_kernel.launch((images * objects,), workspace, scene, topk2, TRIMMING, *choosing)
    write_kernel.launch(by_anchor, *results, workspace, scene, eps, rotated)
    return results
