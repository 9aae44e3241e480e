"""Ordering by falling score, the same on every device: NaN first, 0.0 equal to -0.0, ties by rising index.

Scores become integer keys. A short list is ranked by counting, which costs N * N comparisons but a single launch, or
none where the kernel that needs the ranks calls `count_ranks` itself. A long one is handed to `torch.sort`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._lists import list_and_start, list_grid
from tritonops.kernels._math import all_finite

MAX_COUNTED_PAIRS = 2**28  # about where a radix sort's several launches become cheaper
ROWS = tl.constexpr(32)  # one program ranks this many scores
STEP = tl.constexpr(256)  # against this many at a time


@triton.jit
def widen_scores(scores) -> tl.tensor:
    if scores.dtype.is_floating() and scores.dtype != tl.float64:
        wide = scores.to(tl.float32)
    else:
        wide = scores.to(tl.float64)
    return wide


@triton.jit
def score_keys(scores) -> tl.tensor:
    """Integers in the order of the widened `scores`. None is the largest integer, so adding one is safe."""
    if scores.dtype == tl.float64:
        bits, infinity = scores.to(tl.int64, bitcast=True), 0x7FF << 52
        magnitude = bits & (2**63 - 1)
    else:
        bits, infinity = scores.to(tl.int32, bitcast=True), 0xFF << 23
        magnitude = bits & (2**31 - 1)
    return tl.where(magnitude > infinity, infinity + 1, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def count_ranks(scores, stride, count, first) -> tl.tensor:
    """The ranks of scores `first` to `first + ROWS` among `count`."""
    rows = first + tl.arange(0, ROWS)
    keys = score_keys(widen_scores(tl.load(scores + rows.to(tl.int64) * stride, rows < count, 0)))
    ahead = tl.zeros((ROWS, STEP), tl.int32)
    start = 0
    while start < count:
        others = start + tl.arange(0, STEP)
        loaded = tl.load(scores + others.to(tl.int64) * stride, others < count, 0)
        # Raising the keys of earlier blocks by one lets them win ties with no second comparison.
        rivals = score_keys(widen_scores(loaded)) + (others < first)
        rivals = tl.where(others < count, rivals, -(2 ** (keys.dtype.primitive_bitwidth - 1) - 1))
        ahead += (rivals[None, :] > keys[:, None]).to(tl.int32)
        start += STEP
    tied = (keys[None, :] == keys[:, None]) & (rows[None, :] < rows[:, None])
    return tl.sum(ahead, 1) + tl.sum(tied.to(tl.int32), 1)


@triton.jit(do_not_specialize=["count", "list_stride", "stride"], do_not_specialize_on_alignment=["scores"])
def _rank_kernel(scores, order, count, list_stride, stride) -> None:
    row, first = list_and_start(count, ROWS)
    index = first + tl.arange(0, ROWS)
    tl.store(order + row * count + count_ranks(scores + row * list_stride, stride, count, first), index, index < count)


@triton.jit(
    do_not_specialize=["count", "list_stride", "stride", "non_finite_last"], do_not_specialize_on_alignment=["scores"]
)
def _keys_kernel(scores, keys, count, list_stride, stride, non_finite_last, BLOCK: tl.constexpr) -> None:
    row, first = list_and_start(count, BLOCK)
    index = first + tl.arange(0, BLOCK)
    score = widen_scores(tl.load(scores + row * list_stride + index.to(tl.int64) * stride, index < count))
    if non_finite_last != 0:
        score = tl.where(all_finite((score,)), score, float("-inf"))
    tl.store(keys + row * count + index, score_keys(score), index < count)


def worth_counting(scores: Tensor) -> bool:
    return scores.numel() * scores.shape[1] <= MAX_COUNTED_PAIRS


def descending_order(scores: Tensor, *, non_finite_last: bool = False) -> Tensor:
    """The int64 indices that put each row of `scores` [B, N] in order."""
    count = scores.shape[1]
    if worth_counting(scores) and not non_finite_last:
        order = scores.new_empty(scores.shape, dtype=torch.int64)
        _rank_kernel[list_grid(len(scores), count, ROWS.value)](scores, order, count, *scores.stride())
        return order
    narrow = scores.is_floating_point() and scores.dtype != torch.float64
    keys = scores.new_empty(scores.shape, dtype=torch.int32 if narrow else torch.int64)
    _keys_kernel[list_grid(len(scores), count, 512)](scores, keys, count, *scores.stride(), int(non_finite_last), 512)
    return keys.sort(dim=1, descending=True, stable=True).indices
