"""The IoU of one packed mask with several rivals, by one warp.

The spans of their bands first rule out the rivals that are apart, all at once. For each of the others, the warp counts
the common bits inside the rectangle where their spans meet.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import lowest_bit, popcount
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.masks._words import band_of, load_summaries

RIVALS = tl.constexpr(16)
SPANS = tl.constexpr(32)  # of a mask, that are read at once
BANDS, COLUMNS = tl.constexpr(4), tl.constexpr(128)  # and of its words
MAX_PARTS = 2**12


def parts_for(masks: int, rivals: int) -> int:
    """How many programs share a mask's rivals. While the device has room, each gets fewer than RIVALS."""
    return min(max(cdiv(rivals, RIVALS.value), cdiv(64 * tuning().processors, masks)), rivals, MAX_PARTS)


@triton.jit
def dealt(first) -> tl.tensor:
    """This program's rivals. They are dealt out like cards, since masks that overlap often come in a row."""
    return first + tl.program_id(1) + tl.arange(0, RIVALS) * tl.num_programs(1)


@triton.jit
def meeting(record, rivals, wanted, height) -> tl.tensor:
    """Words in any of which bit i says that the spans of the record `rivals[i]` meet those of `record`."""
    meets = tl.zeros((RIVALS, SPANS), tl.int1)
    start = 0
    while start < tl.cdiv(height, 32):
        band = start + tl.arange(0, SPANS)
        first, end, _ = load_summaries(record, band, band >= 0, height)
        firsts, ends, _ = load_summaries(rivals[:, None], band[None, :], wanted[:, None] & (end > 0)[None, :], height)
        meets |= tl.maximum(firsts, first[None, :]) < tl.minimum(ends, end[None, :])
        start += SPANS
    return tl.sum(tl.where(meets, 1 << tl.arange(0, RIVALS)[:, None], 0), 0).to(tl.uint32)


@triton.jit
def next_rival(pending) -> tuple[tl.tensor, tl.tensor]:
    """The first of those in `meeting`'s words, or RIVALS if there is none; and the words without it."""
    rival = tl.minimum(tl.min(lowest_bit(pending)), RIVALS)
    return rival, pending ^ (pending & (1 << rival).to(tl.uint32))


@triton.jit
def survey(record, rival, height, width) -> tuple:
    """The rectangle of words where two masks meet, their areas, and the most pixels that they can share."""
    top, left = tl.full((SPANS,), height, tl.int32), tl.full((SPANS,), width, tl.int32)
    zeros = tl.zeros((SPANS,), tl.int32)
    bottom, right, area, rival_area, most = zeros, zeros, zeros, zeros, zeros
    start = 0
    while start < tl.cdiv(height, 32):
        band = start + tl.arange(0, SPANS)
        own, other = load_summaries(record, band, band >= 0, height), load_summaries(rival, band, band >= 0, height)
        first, end = tl.maximum(own[0], other[0]), tl.minimum(own[1], other[1])
        meet = first < end
        top, bottom = tl.where(meet, tl.minimum(top, band), top), tl.where(meet, band + 1, bottom)
        left, right = tl.where(meet, tl.minimum(left, first), left), tl.where(meet, tl.maximum(right, end), right)
        area, rival_area = area + own[2], rival_area + other[2]
        most += tl.where(meet, tl.minimum(own[2], other[2]), 0)
        start += SPANS
    rectangle = tl.min(top), tl.max(bottom), tl.maximum(tl.min(left), 0), tl.minimum(tl.max(right), width)
    return rectangle, tl.sum(area), tl.sum(rival_area), tl.sum(most)


@triton.jit
def count_shared(record, rival, rectangle, height, width) -> tl.tensor:
    top, bottom, left, right = rectangle
    counts = tl.zeros((BANDS, COLUMNS), tl.int32)
    while top < bottom:
        band, start = top + tl.arange(0, BANDS)[:, None], left // 4 * 4
        own, other = band_of(record, band, height, width), band_of(rival, band, height, width)
        while start < right:
            x = tl.multiple_of(start, 4) + tl.arange(0, COLUMNS)[None, :]
            inside = (band < bottom) & (x < tl.cdiv(right, 4) * 4)
            counts += popcount(tl.load(own + x, inside, 0) & tl.load(other + x, inside, 0))
            start += COLUMNS
        top += BANDS
    return tl.sum(counts)


@triton.jit
def ratio(shared, divisor) -> tl.tensor:
    """In float64, which holds the counts exactly, and then rounded. The divisor is never 0 for masks that meet."""
    return (shared.to(tl.float64) / divisor.to(tl.float64)).to(tl.float32)
