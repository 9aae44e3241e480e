"""Orders scores of which few usually pass a threshold. Only those are ranked, by counting, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.ranking import descending_order, order_of_keys, worth_counting
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix

OWN, RIVALS = tl.constexpr(128), tl.constexpr(2048)  # the most that a program ranks, and against how many at a time
SELECTIVE = 0.1  # validation uses far lower thresholds, which most scores of a young model pass
OPTIMISM = 8  # counting may take this many times its usual limit of pairs, should every score pass


@triton.jit
def _load_keys(scores, index, end) -> tl.tensor:
    """The bits of positive numbers are in their order, and those of -inf are negative."""
    score = tl.load(scores + index, index < end, float("-inf"))
    return score.to(tl.int64 if score.dtype == tl.float64 else tl.int32, bitcast=True)


@kernel(threads=32)
def _passing_order_kernel(scores, order, count, span) -> None:
    """Of one list, it places those that fail among `span` neighbours, and those that pass among `span` far apart.

    Scores that pass crowd on objects, and would otherwise all fall to a few programs.
    """
    blocks, lane = tl.cdiv(count, span), tl.arange(0, OWN)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    scores, order, end = scores + row * count, order + row * count, tl.minimum((block + 1) * span, count)
    own, neighbours = block + lane * blocks, block * span + lane
    keys, fails = _load_keys(scores, own, count), _load_keys(scores, neighbours, end) < 0
    turn, turns = tl.where(keys >= 0, tl.cumsum((keys >= 0).to(tl.int32), 0) - 1, -1), tl.sum((keys >= 0).to(tl.int32))

    rank, passing_later, start = tl.zeros_like(lane), 0, 0
    while start < count:
        others = start + tl.arange(0, RIVALS)
        rivals = _load_keys(scores, others, count)
        passing_later += tl.sum(((rivals >= 0) & (others >= block * span)).to(tl.int32))
        step = 0
        while step < turns:
            key, index = tl.sum(tl.where(turn == step, keys, 0)), tl.sum(tl.where(turn == step, own, 0))
            # Lowering the key lets earlier rivals win ties with no second comparison.
            ahead = tl.sum((rivals > key - (start + RIVALS <= index)).to(tl.int32))
            if start <= index and index < start + RIVALS:
                ahead += tl.sum(((rivals == key) & (others < index)).to(tl.int32))
            rank += tl.where(turn == step, ahead, 0)
            step += 1
        start += RIVALS
    tl.store(order + rank, own, keys >= 0)
    # One that fails comes behind all earlier scores, and behind the later ones that pass.
    place = neighbours + passing_later - tl.cumsum((~fails).to(tl.int32), 0)
    tl.store(order + place, neighbours, fails & (neighbours < end))


def passing_order(scores: Tensor, threshold: float) -> Tensor:
    """The stable descending order of contiguous [lists, count] `scores`, each above a `threshold` >= 0 or else -inf."""
    (lists, count), tuned = scores.shape, tuning()
    if threshold < SELECTIVE or lists * count * count > OPTIMISM * tuned.nms_counted_pairs:
        if worth_counting(lists, count):
            return descending_order(Matrix(scores, count, 1), lists, count)
        return order_of_keys(scores)  # every device sorts these alike, so they serve as their own keys
    # Each program reads its whole list, so there are only as many as keep the device busy.
    span = OWN.value if lists * count >= 4 * OWN.value * tuned.processors else OWN.value // 4
    order = scores.new_empty(lists, count, dtype=torch.int64)
    _passing_order_kernel.launch((lists * cdiv(count, span),), scores, order, count, span)
    return order
