"""Packed masks: a contiguous int32 tensor, with a record for each mask.

A mask is cut into bands of 32 rows, and each column of a band is a word, with the top row in its lowest bit. So threads
that lie along a row of pixels make whole words, and the runs of COCO's RLE, which go down the columns, lie within them.

A record begins with three numbers for each band: all the first set columns, all the ends of the set columns, and all
the areas. An empty band has zeros. The words follow, band by band. Zeros pad the numbers and each band to a multiple of
four, so that loads can be vectors. The bits past the last row are zeros too.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import popcount


def band_grid(count: int, height: int) -> tuple[int]:
    """A program for each band. `list_and_start(height, 32)` gives its mask and its top row."""
    return (count * cdiv(height, 32),)


@triton.jit
def padded(count) -> tl.tensor:
    return tl.cdiv(count, 4) * 4


@triton.jit
def record_of(words, mask, height, width) -> tl.tensor:
    bands = tl.cdiv(height, 32)
    return words + mask.to(tl.int64) * (padded(3 * bands) + bands * padded(width))


@triton.jit
def band_of(record, band, height, width) -> tl.tensor:
    start = record + padded(3 * tl.cdiv(height, 32)) + band * padded(width)
    return start.to(tl.pointer_type(tl.uint32), bitcast=True)


@triton.jit
def load_words(record, band, x, height, width) -> tl.tensor:
    """Zeros outside the mask."""
    inside = (band >= 0) & (band < tl.cdiv(height, 32)) & (x >= 0) & (x < padded(width))
    return tl.load(band_of(record, band, height, width) + x, inside, 0)


@triton.jit
def no_summary(width, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each lane that writes a band: its first set column, the end of its set columns, and its area."""
    return tl.full((BLOCK,), width, tl.int32), tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)


@triton.jit
def store_words(record, band, x, word, summary, height, width) -> tuple[tl.tensor, ...]:
    """Returns `summary` with these words added. Columns must come from left to right."""
    tl.store(band_of(record, band, height, width) + x, word, x < padded(width))
    first, end, area = summary
    return tl.where(word != 0, tl.minimum(first, x), first), tl.where(word != 0, x + 1, end), area + popcount(word)


@triton.jit
def store_summary(record, band, summary, height) -> None:
    bands, first, end, area = tl.cdiv(height, 32), tl.min(summary[0]), tl.max(summary[1]), tl.sum(summary[2])
    tl.store(record + band, tl.minimum(first, end))
    tl.store(record + bands + band, end)
    tl.store(record + 2 * bands + band, area)
    if band == 0:
        spare = 3 * bands + tl.arange(0, 4)
        tl.store(record + spare, 0, spare < padded(3 * bands))


@triton.jit
def load_summaries(record, band, wanted, height) -> tuple[tl.tensor, ...]:
    """Each band's first set column, the end of its set columns, and its area. Zeros past the last band."""
    bands = tl.cdiv(height, 32)
    at, mask = record + band, wanted & (band < bands)
    return tl.load(at, mask, 0), tl.load(at + bands, mask, 0), tl.load(at + 2 * bands, mask, 0)
