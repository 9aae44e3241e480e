"""Categories of any type as integers, and their division into buckets that can be worked on independently.

Labels may have any values, and the host doesn't know them. So they are hashed into a fixed number of buckets, and
labels that share one are still told apart by comparing them.
"""

import triton
import triton.language as tl

BUCKET_BITS = tl.constexpr(7)
BUCKETS = tl.constexpr(2**BUCKET_BITS.value)
BLOCK = tl.constexpr(2048)


@triton.jit
def label_codes(labels, position) -> tl.tensor:
    """int64 codes that are equal where the labels are: 0.0 and -0.0 get the same, and each NaN its own."""
    if labels.dtype.is_floating():
        wide = labels.to(tl.float64)
        bits = tl.where(wide == 0, 0, wide.to(tl.int64, bitcast=True))
        return tl.where(wide == wide, bits, position.to(tl.int64) + (0xFFF << 51))
    else:
        return labels.to(tl.int64)


@triton.jit
def _buckets_at(labels, stride, index, count) -> tl.tensor:
    """Fibonacci hashing, which spreads consecutive integers evenly. Past `count` the result is BUCKETS."""
    code = label_codes(tl.load(labels + index.to(tl.int64) * stride, index < count, 0), index)
    hashed = ((code ^ (code >> 32)).to(tl.uint32) * 0x9E3779B1) >> (32 - BUCKET_BITS)
    return tl.where(index < count, hashed.to(tl.int32), BUCKETS)


@triton.jit
def list_bucket(labels, stride, count, bucket, members) -> tuple[tl.tensor, tl.tensor]:
    """Writes the positions of a bucket's labels, in order, to its own part of `members`. Returns that part's ends."""
    lower = tl.zeros((BLOCK,), tl.int32)
    first = 0
    while first < count:
        lower += (_buckets_at(labels, stride, first + tl.arange(0, BLOCK), count) < bucket).to(tl.int32)
        first += BLOCK
    start = tl.sum(lower)
    first, stop = 0, start
    while first < count:
        index = first + tl.arange(0, BLOCK)
        own = (_buckets_at(labels, stride, index, count) == bucket).to(tl.int32)
        tl.store(members + stop + tl.cumsum(own, 0) - 1, index, own != 0)
        stop += tl.sum(own)
        first += BLOCK
    tl.debug_barrier()
    return start, stop
