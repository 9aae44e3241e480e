"""IoU and NMS of packed masks. NMS is the greedy core's, by windows, with our comparisons in its triangle of bits."""

import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix, Vector
from tritonops.kernels.masks._pairs import RIVALS, count_shared, dealt, meeting, next_rival, parts_for, ratio, survey
from tritonops.kernels.masks._words import record_of
from tritonops.kernels.nms._candidates import TILE, numbers_in, slots_of
from tritonops.kernels.nms._greedy import make_plan
from tritonops.kernels.nms._labels import label_codes
from tritonops.kernels.nms._results import shortened
from tritonops.kernels.nms._sorting import sort_candidates
from tritonops.kernels.nms._triangle import mask_of, tile_of_mask
from tritonops.kernels.nms._windows import scan_kernel


@kernel(threads=32)
def _iou_kernel(words1, words2, crowd, out, count2, height, width) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, RIVALS)
    record = record_of(words1, row, height, width)
    first = 0
    while first + tl.program_id(1) < count2:
        columns, ious = dealt(first), tl.zeros((RIVALS,), tl.float32)
        lane, pending = next_rival(meeting(record, record_of(words2, columns, height, width), columns < count2, height))
        while lane < RIVALS:
            column = (first + tl.program_id(1) + lane * tl.num_programs(1)).to(tl.int64)
            rival = record_of(words2, column, height, width)
            rectangle, area, rival_area, _ = survey(record, rival, height, width)
            shared = count_shared(record, rival, rectangle, height, width)
            divisor = area - shared + rival_area
            if crowd is not None:
                divisor = tl.where(tl.load(crowd.data + column * crowd.stride) != 0, area, divisor)
            ious = tl.where(lanes == lane, ratio(shared, divisor), ious)
            lane, pending = next_rival(pending)
        tl.store(out + row * count2 + columns, ious, columns < count2)
        first += RIVALS * tl.num_programs(1)


@kernel(threads=32, aligned=["masks_at"])
def _suppressors_kernel(
    workspace, counts, indices, words, labels, length, masks_at, first_tile, tiles, height, width, threshold: tl.float64
) -> None:
    """Compares a window's candidate with its rivals: those before it in the window, and then the masks kept so far.

    The former set their bits in a triangle of zeros. The latter mark the candidate as suppressed.
    """
    workspace, level = numbers_in(workspace, tl.float32), rounded(threshold, tl.float32)
    slots, place, start = slots_of(workspace, 0, length), tl.program_id(0), first_tile * TILE
    bits = tile_of_mask(mask_of(workspace + masks_at, 0, tiles)[0], place // TILE) + place % TILE
    rivals = place + tl.load(counts, first_tile > 0, 0).to(tl.int32)
    source = tl.load(slots.sources + start + place)
    record = record_of(words, source, height, width)
    first = 0
    while first + tl.program_id(1) < rivals:
        turns = dealt(first)
        wanted = turns < rivals
        sources = tl.load(slots.sources + start + turns, turns < place, 0).to(tl.int64)
        sources += tl.load(indices + turns - place, wanted & (turns >= place), 0)
        if labels is not None:
            label = label_codes(tl.load(labels.data + source.to(tl.int64) * labels.stride), source)
            wanted &= label_codes(tl.load(labels.data + sources * labels.stride), sources) == label
        lane, pending = next_rival(meeting(record, record_of(words, sources, height, width), wanted, height))
        while lane < RIVALS:
            rival = record_of(words, tl.sum(tl.where(tl.arange(0, RIVALS) == lane, sources, 0)), height, width)
            rectangle, area, rival_area, most = survey(record, rival, height, width)
            if ratio(most, area - most + rival_area) > level:
                shared = count_shared(record, rival, rectangle, height, width)
                if ratio(shared, area - shared + rival_area) > level:
                    turn = first + tl.program_id(1) + lane * tl.num_programs(1)
                    if turn < place:
                        tl.atomic_or(bits + turn // 32 * TILE, (1 << turn % 32).to(tl.uint32), sem="relaxed")
                    else:
                        tl.store(slots.suppressed + start + place, 1)
            lane, pending = next_rival(pending)
        first += RIVALS * tl.num_programs(1)


def mask_iou(masks1: Tensor, masks2: Tensor, height: int, width: int, crowd: Tensor | None) -> Tensor:
    count1, count2 = masks1.shape[0], masks2.shape[0]
    if not (count1 and count2 and height):
        return masks1.new_zeros(count1, count2, dtype=torch.float32)
    out = masks1.new_empty(count1, count2, dtype=torch.float32)
    _iou_kernel.launch(
        (count1, parts_for(count1, count2)), masks1.contiguous(), masks2.contiguous(),
        None if crowd is None else Vector(crowd, *crowd.stride()), out, count2, height, width,
    )  # fmt: skip
    return out


def mask_nms(
    masks: Tensor, scores: Tensor, height: int, width: int, iou_threshold: float, labels: Tensor | None
) -> Tensor:
    count = masks.shape[0]
    indices = masks.new_empty(count, dtype=torch.int64)
    if not count:
        return indices
    # The core is told of no labels, so it plans windows. Only the comparisons need them.
    masks, kept, plan = masks.contiguous(), indices.new_empty(1), make_plan(masks, 1, count, count, False)
    workspace, masks_at = plan.workspace, plan.schedule.masks_at
    sort_candidates(plan, None, Matrix(scores, 0, *scores.stride()), None, count, 1, None)
    for first, tiles in plan.schedule.windows:
        window = min(tiles * TILE.value, count - first * TILE.value)
        workspace[masks_at:].zero_()
        _suppressors_kernel.launch(
            (window, parts_for(window, first * TILE.value + window)), workspace, kept, indices, masks,
            None if labels is None else Vector(labels, *labels.stride()), count, masks_at, first, tiles, height, width,
            iou_threshold,
        )  # fmt: skip
        scan_kernel.launch(
            (1,), workspace, kept, indices, count, masks_at, first, tiles, count, count, iou_threshold, plan.dtype,
            False, False, False,
        )  # fmt: skip
    return shortened(indices, int(kept.item()))
