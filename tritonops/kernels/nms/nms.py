"""Greedy NMS: sort the candidates (`_sorting`), then suppress among them (`_greedy`). A few take a single launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.ranking import load_scores, score_keys
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.nms._candidates import (
    empty_workspace,
    load_slots,
    numbers_in,
    pad_candidates,
    record_size,
    slots_of,
    store_slots,
)
from tritonops.kernels.nms._greedy import MAX_IMAGES, UPRIGHT, Geometry, empty_results, make_plan, suppress
from tritonops.kernels.nms._resolution import append_kept, compare_and_resolve, pad_indices
from tritonops.kernels.nms._results import shortened
from tritonops.kernels.nms._sorting import load_candidates, sort_candidates

MAX_CANDIDATES = 2**23  # a larger batch goes in rounds, which bounds the scratch memory
FEW = tl.constexpr(256)
FEW_MASK = tl.constexpr(FEW.value**2 // 32)  # elements of the workspace for each image, behind the records


@triton.jit
def _ranks_among_few(keys, count, room) -> tl.tensor:
    """Each thread holds one key, and passes over all of them in `room`."""
    index = tl.arange(0, FEW)
    room = room.to(tl.pointer_type(keys.dtype), bitcast=True)
    tl.store(room + index, tl.where(index < count, keys, -(2 ** (keys.dtype.primitive_bitwidth - 1) - 1)))
    tl.debug_barrier()
    ahead = tl.zeros((32, FEW), tl.int32)
    first = 0
    while first < count:
        # Lowering the key lets the earlier words win ties with no second comparison.
        rivals = tl.load(room + tl.multiple_of(first, 32) + tl.arange(0, 32))
        ahead += (rivals[:, None] > keys - (first < index // 32 * 32)).to(tl.int32)
        first += 32
    rank = tl.sum(ahead, 0)
    if tl.sum(tl.where(index < count, index - rank, 0)) != 0:  # some ranks are equal, so a word holds a tie
        for distance in tl.static_range(1, 32):
            rank += (index % 32 >= distance) & (tl.load(room + index - distance, index % 32 >= distance, 0) == keys)
    return rank


@kernel(threads=FEW.value, all_registers=True)
def _few_kernel(
    workspace, counts, indices, boxes, scores, idxs, count, width, sharing, unordered, filtering,
    score_threshold: tl.float64, iou_threshold: tl.float64, DTYPE: tl.constexpr, INCLUSIVE: tl.constexpr,
) -> None:  # fmt: skip
    """All of NMS for an image of at most FEW boxes."""
    workspace = numbers_in(workspace, DTYPE)
    image, index = tl.program_id(0).to(tl.int64), tl.arange(0, FEW)
    slots = slots_of(workspace, image, count)
    room = slots_of(workspace, tl.num_programs(0).to(tl.int64), count).table + image * FEW_MASK
    source, label, entries = load_candidates(
        workspace, boxes, scores, idxs, image, index.to(tl.int64), index < count, count, sharing, unordered, filtering,
        score_threshold, INCLUSIVE, None,
    )  # fmt: skip
    rank = _ranks_among_few(score_keys(load_scores(scores, image, index, index < count)), count, room)
    store_slots(slots, rank, source, label, entries, index < count)
    pad_candidates(slots, count, FEW)
    tl.debug_barrier()

    bits, threshold = room.to(tl.pointer_type(tl.uint32), bitcast=True), rounded(iou_threshold, DTYPE)
    candidates = load_slots(slots, index, False)
    alive = candidates[0] >= 0
    keep = compare_and_resolve(slots, bits, 0, count, alive, threshold, idxs is not None, INCLUSIVE)
    indices += image * width
    kept = tl.minimum(append_kept(slots, candidates, keep, 0, indices, width, False, False), width)
    tl.store(counts + image, kept)
    pad_indices(indices, kept, width, FEW)


def _select(
    indices: Tensor, counts: Tensor, boxes: Matrices, scores: Matrix, idxs: Matrix | None, images: int, count: int,
    width: int, sharing: int, iou_threshold: float, score_threshold: float | None, geometry: Geometry,
    order: Tensor | None,
) -> None:  # fmt: skip
    inclusive, unordered, rotated_format = geometry
    if count <= tuning().nms_one_launch_boxes and rotated_format is None:
        dtype = triton_dtype(boxes.data)
        workspace = empty_workspace(counts, images * (record_size(count, dtype) + FEW_MASK.value), dtype)
        _few_kernel.launch(
            (images,), workspace, counts, indices, boxes, scores, idxs, count, width, sharing, int(unordered),
            int(score_threshold is not None), score_threshold or 0.0, iou_threshold, dtype, inclusive,
        )  # fmt: skip
        return
    plan = make_plan(boxes.data, images, count, width, idxs is not None, geometry)
    sort_candidates(plan, boxes, scores, idxs, count, sharing, score_threshold, order)
    suppress(plan, iou_threshold, indices, counts)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int | None,
    idxs: Tensor | None,
    score_threshold: float | None,
    inclusive: bool,
    unordered: bool,
) -> Tensor:
    return _one_image(boxes, scores, iou_threshold, max_output, idxs, score_threshold, Geometry(inclusive, unordered))


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None, fmt: str
) -> Tensor:
    return _one_image(boxes, scores, iou_threshold, max_output, idxs, None, Geometry(rotated_format=fmt))


def nms_quadri(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None
) -> Tensor:
    return nms_rotated(boxes, scores, iou_threshold, max_output, idxs, "quadrilateral")


def _one_image(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None, idxs: Tensor | None,
    score_threshold: float | None, geometry: Geometry,
) -> Tensor:  # fmt: skip
    count = boxes.shape[0]
    limit = count if max_output is None else min(count, max_output)
    indices = boxes.new_empty(limit, dtype=torch.int64)
    if limit == 0:
        return indices
    kept = indices.new_empty(1)
    _select(
        indices, kept, Matrices(boxes, 0, *boxes.stride()), Matrix(scores, 0, *scores.stride()),
        None if idxs is None else Matrix(idxs, 0, *idxs.stride()),
        1, count, limit, 1, iou_threshold, score_threshold, geometry, None,
    )  # fmt: skip
    return shortened(indices, int(kept.item()))


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None,
    score_threshold: float | None,
    *,
    geometry: Geometry = UPRIGHT,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scores` may have several consecutive rows for each image of `boxes`; the results have a row for each.

    A caller that has the rows' `descending_order` passes it.
    """
    rows, count = scores.shape
    indices, counts = empty_results(scores, rows, max_output)
    if rows * count * max_output == 0:
        return indices.fill_(-1), counts.zero_()
    sharing, step = rows // boxes.shape[0], max(min(MAX_IMAGES, MAX_CANDIDATES // count), 1)
    if rows <= step:
        _select(
            indices, counts, Matrices(boxes, *boxes.stride()), Matrix(scores, *scores.stride()),
            None if idxs is None else Matrix(idxs, *idxs.stride()),
            rows, count, max_output, sharing, iou_threshold, score_threshold, geometry, order,
        )  # fmt: skip
        return indices, counts
    for part in _rounds(rows, sharing, step):
        indices[part], counts[part] = nms_padded(
            boxes[part.start // sharing : (part.stop - 1) // sharing + 1], scores[part], iou_threshold, max_output,
            None if idxs is None else idxs[part], score_threshold,
            geometry=geometry, order=None if order is None else order[part],
        )  # fmt: skip
    return indices, counts


def _rounds(rows: int, sharing: int, step: int) -> list[slice]:
    """Slices of up to `step` rows that each hold either whole images, of `sharing` rows, or a part of one."""
    stride = max(step // sharing, 1) * sharing
    return [
        slice(start, min(start + step, first + stride, rows))
        for first in range(0, rows, stride)
        for start in range(first, min(first + stride, rows), step)
    ]
