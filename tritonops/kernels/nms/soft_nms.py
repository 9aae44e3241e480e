"""Soft-NMS. Each selection changes the scores that decide the next, so one program makes all those of a list.

Many labelled boxes make a list for each bucket of labels. Selected scores never rise and ties go by index, so ranking
the scores that boxes were selected with merges the buckets into the order that a single list would have.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import load_corners
from tritonops.kernels.common.arithmetic import all_finite, divide, exp_in_own_type, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.ranking import descending_order, score_keys
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix, Vector
from tritonops.kernels.nms._candidates import empty_workspace, numbers_in, record_size, slots_of, store_slots
from tritonops.kernels.nms._labels import BUCKETS, label_codes, list_bucket
from tritonops.kernels.nms._results import shortened
from tritonops.kernels.nms._suppression import load_entries, side

THREADS = 256


@triton.jit
def _entries(corners, INCLUSIVE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The corners and the area, which is NaN if the box isn't finite."""
    x1, y1, x2, y2 = corners
    return (
        x1,
        y1,
        x2,
        y2,
        tl.where(all_finite(corners), side(x1, x2, INCLUSIVE) * side(y1, y2, INCLUSIVE), float("nan")),
    )


@triton.jit
def _iou(a, b, INCLUSIVE: tl.constexpr) -> tl.tensor:
    """NaN where the union is empty or a box isn't finite."""
    width = tl.maximum(side(tl.maximum(a[0], b[0]), tl.minimum(a[2], b[2]), INCLUSIVE), 0)
    height = tl.maximum(side(tl.maximum(a[1], b[1]), tl.minimum(a[3], b[3]), INCLUSIVE), 0)
    return divide(width * height, a[4] + b[4] - width * height)


@triton.jit
def _weight(iou, parameter, METHOD: tl.constexpr) -> tl.tensor:
    """1 where `iou` is NaN. The `parameter` is the IoU threshold, or for the Gaussian 1 / sqrt(sigma)."""
    if METHOD == "gaussian":
        scaled = iou * parameter
        return tl.where(iou > 0, exp_in_own_type(-(scaled * scaled)), 1)
    elif METHOD == "linear":
        return tl.where(iou >= parameter, 1 - iou, 1)
    else:
        return tl.where(iou >= parameter, 0.0, 1.0)


@triton.jit
def _better(best, score, slot, alive) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's best key so far, and its first slot with that key."""
    keys = score_keys(score)
    better = alive & (keys > best[0])
    return tl.where(better, keys, best[0]), tl.where(better, slot, best[1])


@triton.jit
def _choose(best, no_keys, stop) -> tl.tensor:
    """The slot of the best score, or `stop` if there is none."""
    return tl.min(tl.where((best[0] == tl.max(best[0])) & (best[0] != no_keys), best[1], stop))


@triton.jit
def _load_block(slots, slot, stop, LABELLED: tl.constexpr) -> tuple:
    """The boxes' indices, which are complemented once they are out, their labels and their entries."""
    present = slot < stop
    label = tl.load(slots.labels + slot, present, 0) if LABELLED else tl.zeros_like(slot)
    box = load_entries(slots.table + slot, slots.pitch, present)
    return tl.load(slots.sources + slot, present, -1), label, box


@triton.jit
def _after_selection(state, box, label, slot, selection, rule, METHOD: tl.constexpr, INCLUSIVE: tl.constexpr) -> tuple:
    """A block's scores, and which are alive. The chosen box keeps the score that it was selected with."""
    score, alive = state
    chosen, winner, winner_label = selection
    parameter, least_key = rule
    weight = _weight(_iou(winner, box, INCLUSIVE), parameter, METHOD).to(score.dtype)
    alive &= slot != chosen
    score = tl.where(alive & (score > 0) & (label == winner_label), tl.where(weight == 0, 0, score * weight), score)
    return score, alive & (score_keys(score) >= least_key)


@triton.jit
def _report(out_indices, out_scores, slots, current, order, selections, BLOCK: tl.constexpr) -> None:
    first = 0
    while first < selections:
        turn = first + tl.arange(0, BLOCK)
        slot = tl.load(order + turn, turn < selections, 0)
        source, score = tl.load(slots.sources + slot, turn < selections), tl.load(current + slot, turn < selections)
        index = tl.where(source < 0, -1 - source, source)
        tl.store(out_scores + (index if out_indices is None else turn), score, turn < selections)
        if out_indices is not None:
            tl.store(out_indices + turn, index, turn < selections)
        first += BLOCK


@kernel(threads=THREADS, all_registers=True)
def _soft_nms_kernel(
    workspace, current, out_indices, out_scores, out_counts, boxes, scores, idxs, count, limit, strict, unordered,
    parameter: tl.float64, score_threshold: tl.float64, DTYPE: tl.constexpr, METHOD: tl.constexpr,
    INCLUSIVE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Without `out_indices` a program takes a bucket, and `out_scores` are by box, with -inf for the unselected."""
    workspace = numbers_in(workspace, DTYPE)
    slots, lanes = slots_of(workspace, 0, count), tl.arange(0, BLOCK)
    floor = rounded(score_threshold, current.dtype.element_ty)
    no_keys = score_keys(tl.full((BLOCK,), float("-inf"), floor.dtype)) - 1
    if out_indices is None:
        start, stop = list_bucket(idxs.data, idxs.stride, count, tl.program_id(0), slots.suppressed)
    else:
        start, stop = 0, count

    best, first = (no_keys, lanes), start
    while first < stop:
        slot, present = first + lanes, first + lanes < stop
        index = (tl.load(slots.suppressed + slot, present, 0) if out_indices is None else slot).to(tl.int64)
        corners = load_corners(boxes.data + index * boxes.row_stride, boxes.column_stride, present, unordered, DTYPE)
        label = 0 if idxs is None else label_codes(tl.load(idxs.data + index * idxs.stride, present, 0), index)
        score = tl.load(scores.data + index * scores.stride, present, 0).to(floor.dtype)
        alive = present & ((strict == 0) | (score > floor))
        tl.debug_barrier()
        store_slots(slots, slot, tl.where(alive, index, -1), label, _entries(corners, INCLUSIVE), present)
        tl.store(current + slot, score, present)
        if out_indices is None:
            tl.store(out_scores + index, float("-inf"), present)
        best = _better(best, score, slot, alive)
        first += BLOCK
    tl.debug_barrier()

    # One pass over the boxes applies a selection and finds the next. The first block stays in registers.
    held_slot = start + lanes
    held_index, held_label, held_box = _load_block(slots, held_slot, stop, idxs is not None)
    held = tl.load(current + held_slot, held_slot < stop, 0), held_index >= 0
    least_key = score_keys(floor) + strict  # of a score that stays
    rule, order = (rounded(parameter, DTYPE), least_key), slots.suppressed + start
    selections, chosen = 0, _choose(best, no_keys, stop)
    first_passes = tl.max((best[0] >= least_key).to(tl.int32))  # MMCV selects its first even if it doesn't
    while chosen < stop and selections < limit:
        tl.store(order + selections, chosen)
        winner_label = 0 if idxs is None else tl.load(slots.labels + chosen)
        selection = chosen, load_entries(slots.table + chosen, slots.pitch), winner_label
        held = _after_selection(held, held_box, held_label, held_slot, selection, rule, METHOD, INCLUSIVE)
        best, first = _better((no_keys, lanes), held[0], held_slot, held[1]), start + BLOCK
        while first < stop:
            slot = first + lanes
            index, label, box = _load_block(slots, slot, stop, idxs is not None)
            state = tl.load(current + slot, slot < stop, 0), index >= 0
            score, alive = _after_selection(state, box, label, slot, selection, rule, METHOD, INCLUSIVE)
            tl.store(current + slot, score, alive)
            tl.store(slots.sources + slot, -1 - index, state[1] & ~alive)
            best = _better(best, score, slot, alive)
            first += BLOCK
        tl.debug_barrier()
        selections, chosen = selections + 1, _choose(best, no_keys, stop)
    tl.debug_barrier()
    tl.store(current + held_slot, held[0], held_slot < stop)
    tl.debug_barrier()
    _report(out_indices, out_scores, slots, current, order, selections, BLOCK)
    tl.store(out_counts + tl.program_id(0), selections * first_passes)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    max_output: int | None,
    method: str,
    iou_threshold: float,
    sigma: float,
    score_threshold: float,
    strict_threshold: bool,
    inclusive: bool,
    unordered: bool,
) -> tuple[Tensor, Tensor]:
    count, tuned = boxes.shape[0], tuning()
    limit = count if max_output is None else min(count, max_output)
    decayed = boxes.new_empty(count, dtype=compute_dtype(scores))
    if limit == 0:
        return boxes.new_empty(0, dtype=torch.int64), decayed.new_empty(0)
    in_buckets = idxs is not None and count >= tuned.soft_nms_bucketed_boxes
    programs, dtype = BUCKETS.value if in_buckets else 1, triton_dtype(boxes)
    indices = None if in_buckets else boxes.new_empty(limit, dtype=torch.int64)
    counts = boxes.new_empty(programs, dtype=torch.int32)
    _soft_nms_kernel.launch(
        (programs,), empty_workspace(boxes, record_size(count, dtype), dtype), torch.empty_like(decayed),
        indices, decayed, counts, Matrix(boxes, *boxes.stride()), Vector(scores, *scores.stride()),
        None if idxs is None else Vector(idxs, *idxs.stride()), count, limit, int(strict_threshold), int(unordered),
        1 / math.sqrt(sigma) if method == "gaussian" else iou_threshold, score_threshold,
        dtype, method, inclusive, tuned.soft_nms_block,
    )  # fmt: skip
    if indices is None:
        indices = descending_order(Matrix(decayed, 0, 1), 1, count).resize_(count)
        decayed = decayed[indices]
    # If no score passes, MMCV still returns the best.
    selections = min(max(sum(counts.tolist()), 0 if strict_threshold else 1), limit)
    return shortened(indices, selections), shortened(decayed, selections)
