"""Lists the few points of a block that lie in a box, in their order.

Each of a program's warps has a stretch of the block, and reads it 32 neighbours at a time. A thread notes its hits as
the bits of a word. So warps need to compare their counts only once for each block.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.bits import low_bits, pack, popcount

WARPS, STEPS = tl.constexpr(8), tl.constexpr(8)
LAST_BIT = tl.constexpr(1 << (STEPS.value - 1))
THREADS = tl.constexpr(32 * WARPS.value)
BLOCK = tl.constexpr(THREADS.value * STEPS.value)


@triton.jit
def index_at(start, step) -> tl.tensor:
    """Each thread's point at a step through the block that begins at `start`."""
    thread = tl.arange(0, THREADS)
    return start + 32 * step + (thread // 32 * (32 * STEPS) + thread % 32)


@triton.jit
def noted(hits, hit) -> tl.tensor:
    """With one more step's. Setting each bit in place would compile to a round trip through local memory."""
    return (hits >> 1) + tl.where(hit, LAST_BIT, 0).to(tl.uint32)


@triton.jit
def _for_each_lane(of_warps) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(of_warps[:, None], (WARPS, 32)), (THREADS,))


@triton.jit
def append_hits(target, length, room, hits, start, wrap=None) -> tl.tensor:
    """Adds a block's `hits` to a list of `length`, as far as there is `room`, and returns its length with them all.

    In a ring, a place is masked with `wrap`.
    """
    counts = tl.sum(tl.reshape(popcount(hits), (WARPS, 32)), 1)
    first, lanes_before = length + _for_each_lane(tl.cumsum(counts, 0) - counts), low_bits(tl.arange(0, THREADS) % 32)
    for step in tl.static_range(STEPS):
        hit = (hits & (1 << step)) != 0
        word = _for_each_lane(pack(hit))
        place = first + popcount(word & lanes_before)
        tl.store(target + (place if wrap is None else place & wrap), index_at(start, step), hit & (place < room))
        first += popcount(word)
    return length + tl.sum(counts)
