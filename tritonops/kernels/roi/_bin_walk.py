"""How a warp adds up the bins that reach its tile, for a job of `_tile_plan`.

What doesn't depend on the channel is worked out by the lanes side by side, and then handed round:

1. Each lane takes a RoI that reaches the tile, and finds the window of its bins that may.
2. Each lane takes one of those bins, whichever RoI's it is, and notes whether it does reach the tile, and how.
3. The warp adds those that do, in their order, and fetches each one's gradient while it adds the one before.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.bits import nth_bit, popcount
from tritonops.kernels.roi._tile_plan import WORDS, fold_long_sums, own_hits

LANES = WORDS


@triton.jit
def _deal(ends, item) -> tuple[tl.tensor, tl.tensor]:
    """The lanes have lists, which one after another end at `ends`. Whose an `item` is, and its place in that list."""
    owner, start = tl.zeros_like(item), tl.zeros_like(item)
    for level in tl.static_range(1, 6):
        end = tl.gather(ends, owner + ((LANES >> level) - 1), 0)
        owner, start = tl.where(end <= item, owner + (LANES >> level), owner), tl.where(end <= item, end, start)
    return owner, item - start


@triton.jit
def of_lane(notes, lane) -> tl.tensor:
    """From a 3-D block that has the lanes along its last axis, the numbers of one."""
    return tl.gather(notes, tl.full((notes.shape[0], notes.shape[1], 1), lane, tl.int32), 2)


@triton.jit
def integer_of_lane(integers, lane) -> tl.tensor:
    """As a scalar, which is 0 for the lane past the last."""
    return tl.sum(tl.where(tl.arange(0, LANES) == lane, integers, 0))


@triton.jit
def sum_over_bins(
    work, plan, job, total, arguments,
    WINDOW: tl.constexpr, NOTE: tl.constexpr, FETCH: tl.constexpr, SPREAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the job's bins to the zeros in `total`. RoIs count from the round's first, and `bins` is (RoI, row, column).

    WINDOW(rois, arguments) -> first_row, end_row, first_column, end_column
    NOTE(bins, arguments) -> reaches, notes
    FETCH(bins, lane, arguments) -> fetched; `lane` may be LANES, and then any result will do
    SPREAD(total, notes, lane, fetched, arguments) -> total
    """
    lanes = tl.arange(0, LANES)
    earlier, terms = tl.zeros_like(total), tl.full((), 0, tl.int32)
    first_word = 0
    while first_word * 32 < plan.rois:
        words = own_hits(work, plan, job, first_word).to(tl.uint32)
        first_hit, hit_ends, hits = 0, tl.cumsum(popcount(words), 0), tl.sum(popcount(words))
        while first_hit < hits:
            word, rank = _deal(hit_ends, tl.minimum(first_hit + lanes, hits - 1))
            rois = (first_word + word) * 32 + nth_bit(tl.gather(words, word, 0), rank)
            first_row, end_row, first_column, end_column = WINDOW(rois, arguments)
            across = tl.maximum(end_column - first_column, 0)
            areas = tl.where(first_hit + lanes < hits, tl.maximum(end_row - first_row, 0) * across, 0)
            first_bin, bin_ends, count = 0, tl.cumsum(areas, 0), tl.sum(areas)
            while first_bin < count:
                owner, place = _deal(bin_ends, tl.minimum(first_bin + lanes, count - 1))
                line = tl.gather(across, owner, 0)
                row = tl.gather(first_row, owner, 0) + place // line
                bins = tl.gather(rois, owner, 0), row, tl.gather(first_column, owner, 0) + place % line
                reaches, notes = NOTE(bins, arguments)
                pending = tl.where(reaches & (first_bin + lanes < count), lanes, LANES)
                lane = tl.min(pending)
                fetched = FETCH(bins, lane, arguments)
                while lane < LANES:
                    next_lane = tl.min(tl.where(pending > lane, pending, LANES))
                    ahead = FETCH(bins, next_lane, arguments)
                    total = SPREAD(total, notes, lane, fetched, arguments)
                    lane, fetched, terms = next_lane, ahead, terms + 1
                earlier, total, terms = fold_long_sums(earlier, total, terms)
                first_bin += LANES
            first_hit += LANES
        first_word += WORDS
    return earlier + total
