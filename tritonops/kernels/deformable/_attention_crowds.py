"""Atomic sums that stay accurate however many samples fall on one cell.

Each term first draws a ticket from its cell's counter. The first TERMS tickets add to the cell itself, and each further
TERMS to a spare row, so that no sum is long. The spare rows are added to their cells at the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel

TERMS = tl.constexpr(128)  # their roundings come to at most 128 * 2**-24, which is 7.6e-6
COUNTERS, SPARES, CLEARED = tl.constexpr(1024), tl.constexpr(8), tl.constexpr(8192)  # of a block


class Crowds(NamedTuple):
    ledger: Any  # zeros at first; `ledger_parts` divides it
    tickets: Any  # [samples, 4 corners]
    spares: Any  # [spare_count, channels]
    counters: Any  # images * heads * cells
    spare_count: Any


@triton.jit
def ledger_parts(crowds) -> tuple[tl.tensor, ...]:
    """Each cell's count and first spare row; at that row, 1 + the cell's counter; and the number of rows given out."""
    firsts = crowds.ledger + crowds.counters
    owners = firsts + crowds.counters
    return crowds.ledger, firsts, owners, owners + crowds.spare_count


@triton.jit
def clear_share(target, length) -> None:
    """This program's CLEARED values, if `target` is that long."""
    start = tl.program_id(0).to(tl.int64) * CLEARED
    if start < length:
        for step in range(0, CLEARED, 512):
            index = start + step + tl.arange(0, 512)
            tl.store(target + index, 0, index < length)


@kernel()
def attend_allot_kernel(crowds) -> None:
    """Gives each crowded cell its spare rows, side by side."""
    counts, firsts, owners, given = ledger_parts(crowds)
    counter = tl.program_id(0).to(tl.int64) * COUNTERS + tl.arange(0, COUNTERS)
    needed = tl.maximum(tl.load(counts + counter, counter < crowds.counters, 0) - 1, 0) // TERMS
    total = tl.sum(needed)
    if total > 0:
        first = tl.atomic_add(given, total, sem="relaxed") + tl.cumsum(needed, 0) - needed
        tl.store(firsts + counter, first, needed > 0)
        tl.store(owners + first, counter + 1, needed > 0)


@kernel(threads=32)
def attend_merge_kernel(sums, crowds, cells, heads, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr) -> None:
    """The program of a cell's first spare row adds them all to that cell."""
    counts, _firsts, owners, _given = ledger_parts(crowds)
    first = tl.program_id(0).to(tl.int64)
    counter = tl.load(owners + first).to(tl.int64) - 1
    if counter >= 0:
        end = first + (tl.load(counts + counter) - 1) // TERMS
        maps, cell = counter // cells, counter % cells
        target = sums + ((maps // heads * cells + cell) * heads + maps % heads) * HEAD_SIZE
        for first_channel in range(0, HEAD_SIZE, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)
            present = channel < HEAD_SIZE
            total = tl.zeros((SPARES, CHANNELS), sums.dtype.element_ty)
            lost, start = total, first
            while start < end:
                row = start + tl.arange(0, SPARES)[:, None]
                terms = tl.load(crowds.spares + row * HEAD_SIZE + channel[None, :], (row < end) & present[None, :], 0)
                total, lost = add_compensated(total, lost, terms)
                start += SPARES
            tl.atomic_add(target + channel, tl.sum(total, 0), present, sem="relaxed")
