"""Ordering by falling score, the same on every device: NaN first, 0.0 equal to -0.0, ties by rising index.

Scores become integer keys. A short list is ranked by counting, which costs N * N comparisons but a single launch, or
none where the kernel that needs the ranks calls `count_ranks` itself. A long one is handed to `torch.sort`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import all_finite
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix

ROWS = tl.constexpr(32)  # one program ranks this many scores
STEP = tl.constexpr(256)  # against this many at a time
KEYS = tl.constexpr(512)
_NARROW = (torch.float32, torch.float16, torch.bfloat16)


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
def load_scores(scores, row, index, mask) -> tl.tensor:
    """From a `Matrix` with a row for each list."""
    at = scores.data + row * scores.row_stride + index.to(tl.int64) * scores.column_stride
    return widen_scores(tl.load(at, mask, 0))


@triton.jit
def count_ranks(scores, row, count, first) -> tl.tensor:
    """The ranks of scores `first` to `first + ROWS` among the `count` of a list."""
    index = first + tl.arange(0, ROWS)
    keys = score_keys(load_scores(scores, row, index, index < count))
    ahead = tl.zeros((ROWS, STEP), tl.int32)
    start = 0
    while start < count:
        others = start + tl.arange(0, STEP)
        # Raising the keys of earlier blocks by one lets them win ties with no second comparison.
        rivals = score_keys(load_scores(scores, row, others, others < count)) + (others < first)
        rivals = tl.where(others < count, rivals, -(2 ** (keys.dtype.primitive_bitwidth - 1) - 1))
        ahead += (rivals[None, :] > keys[:, None]).to(tl.int32)
        start += STEP
    tied = (keys[None, :] == keys[:, None]) & (index[None, :] < index[:, None])
    return tl.sum(ahead, 1) + tl.sum(tied.to(tl.int32), 1)


@kernel()
def _rank_kernel(scores, order, count) -> None:
    row, first = list_and_start(count, ROWS)
    index = first + tl.arange(0, ROWS)
    tl.store(order + row * count + count_ranks(scores, row, count, first), index, index < count)


@kernel()
def _keys_kernel(scores, keys, count, non_finite_last) -> None:
    row, first = list_and_start(count, KEYS)
    index = first + tl.arange(0, KEYS)
    score = load_scores(scores, row, index, index < count)
    if non_finite_last != 0:
        score = tl.where(all_finite((score,)), score, float("-inf"))
    tl.store(keys + row * count + index, score_keys(score), index < count)


def worth_counting(lists: int, count: int) -> bool:
    return lists * count * count <= tuning().nms_counted_pairs


def empty_keys(like: Tensor, lists: int, count: int, score_type: torch.dtype) -> Tensor:
    """For a kernel to fill with `score_keys`."""
    return like.new_empty(lists, count, dtype=torch.int32 if score_type in _NARROW else torch.int64)


def order_of_keys(keys: Tensor) -> Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices


def descending_order(scores: Matrix, lists: int, count: int, *, non_finite_last: bool = False) -> Tensor:
    """The int64 indices [lists, count] that put each row of `scores` in order."""
    if worth_counting(lists, count) and not non_finite_last:
        order = scores.data.new_empty(lists, count, dtype=torch.int64)
        _rank_kernel.launch(list_grid(lists, count, ROWS.value), scores, order, count)
        return order
    keys = empty_keys(scores.data, lists, count, scores.data.dtype)
    _keys_kernel.launch(list_grid(lists, count, KEYS.value), scores, keys, count, int(non_finite_last))
    return order_of_keys(keys)
