"""Ordering by falling score, the same on every device: NaN first, 0.0 equal to -0.0, ties by rising index.

Scores become integer keys. A short list is ranked by counting, inside whichever kernel needs the ranks, which costs
N * N comparisons but no launch of its own. A long one is handed to `torch.sort`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_COUNTED_PAIRS = 2**28  # about where a radix sort's several launches become cheaper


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
def count_ranks(scores, stride, count, first, ROWS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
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


@triton.jit(do_not_specialize=["total", "count", "list_stride", "stride"], do_not_specialize_on_alignment=["scores"])
def _keys_kernel(scores, keys, total, count, list_stride, stride, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    loaded = tl.load(scores + at // count * list_stride + at % count * stride, at < total)
    tl.store(keys + at, score_keys(widen_scores(loaded)), at < total)


def sorted_order(scores: Tensor) -> Tensor | None:
    """The order of each row of `scores` [B, N], or None where `count_ranks` is the faster way."""
    if scores.numel() * scores.shape[1] <= MAX_COUNTED_PAIRS:
        return None
    narrow = scores.is_floating_point() and scores.dtype != torch.float64
    keys = scores.new_empty(scores.shape, dtype=torch.int32 if narrow else torch.int64)
    _keys_kernel[(triton.cdiv(keys.numel(), 512),)](scores, keys, keys.numel(), keys.shape[1], *scores.stride(), 512)
    return keys.sort(dim=1, descending=True, stable=True).indices
