"""The distribution focal loss of one side of a block of anchors' boxes: a cross-entropy against two adjacent bins.

`logits` points at each anchor's first bin of that side. Only the `used` anchors are read.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import maximum, minimum, rounded, sin_cos

BINS = tl.constexpr(16)  # at a time


@triton.jit
def side_distances(box, x, y) -> tuple[tl.tensor, ...]:
    """From the point (x, y) to the left, top, right and bottom of a `box` of four numbers, or of five in its axes."""
    if len(box) == 4:
        return x - box[0], y - box[1], box[2] - x, box[3] - y
    else:
        sin, cos = sin_cos(box[4])
        sin, cos, dx, dy = sin.to(x.dtype), cos.to(x.dtype), x - box[0], y - box[1]
        along, across = dx * cos + dy * sin, dy * cos - dx * sin
        return 0.5 * box[2] + along, 0.5 * box[3] + across, 0.5 * box[2] - along, 0.5 * box[3] - across


@triton.jit
def target_of(distances, side, bins) -> tl.tensor:
    """The distance to one side, kept short of the last bin."""
    odd = side % 2 == 1
    near, far = tl.where(odd, distances[1], distances[0]), tl.where(odd, distances[3], distances[2])
    limit = (tl.cast(bins - 1, tl.float64) - rounded(0.01, tl.float64)).to(near.dtype)
    return minimum(maximum(tl.where(side < 2, near, far), 0.0), limit)


@triton.jit
def cross_entropy(logits, stride, bins, used, target) -> tuple[tl.tensor, ...]:
    """The loss; the largest logit; and the sum of the exponentials, less that one."""
    top = tl.full(target.shape, float("-inf"), target.dtype)
    start = 0
    while start < bins:
        top = tl.maximum(top, tl.max(_load(logits, stride, start, bins, used, target.dtype), 1))
        start += BINS
    total, missed = tl.zeros_like(target), tl.zeros_like(target)
    start = 0
    while start < bins:
        below = top[:, None] - _load(logits, stride, start, bins, used, target.dtype)
        share = _shares(target, start)
        total += tl.sum(tl.exp(-below), 1)
        missed += tl.sum(tl.where(share == 0, 0, share * below), 1)
        start += BINS
    return missed + tl.log(total), top, total


@triton.jit
def store_slopes(out, present, logits, stride, bins, used, target, upstream) -> None:
    """Stores `upstream` times the loss's derivatives at `out`, for the anchors that are `present`."""
    _, top, total = cross_entropy(logits, stride, bins, used, target)
    per_total = 1 / total
    start = 0
    while start < bins:
        odds = tl.exp(_load(logits, stride, start, bins, used, target.dtype) - top[:, None])
        slope = upstream[:, None] * (odds * per_total[:, None] - _shares(target, start))
        place = start + tl.arange(0, BINS)[None, :]
        tl.store(out[:, None] + place, tl.where(used[:, None], slope, 0), present[:, None] & (place < bins))
        start += BINS


@triton.jit
def _load(logits, stride, start, bins, used, DTYPE: tl.constexpr) -> tl.tensor:
    place = start + tl.arange(0, BINS)[None, :]
    at = logits[:, None] + place.to(tl.int64) * stride
    return tl.load(at, used[:, None] & (place < bins), float("-inf")).to(DTYPE)


@triton.jit
def _shares(target, start) -> tl.tensor:
    """How much of the target each bin holds. No bin is looked up, so a NaN can't become an index."""
    place = (start + tl.arange(0, BINS)[None, :]).to(target.dtype)
    return maximum(1 - tl.abs(place - target[:, None]), 0.0)
