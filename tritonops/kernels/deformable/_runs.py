"""Sums over samples that fell in the same place, without atomics, however many fell there.

A sample's key says where it fell. Sorted by key, those of one place are a run, and each cell gathers from the runs
around it. A run of CROWD or more samples would hold its cells up, so other programs first sum it in pieces, and the
cells add up those. The pieces follow from the run's bounds alone, so the sums always repeat.

A run's last piece takes what is left, so that every piece has at least CROWD samples and holds a multiple of CROWD. The
first of those over CROWD is its slot: slots need no counting, and no two pieces have the same.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import all_finite, cdiv

ENTRIES = tl.constexpr(16)  # of a piece, summed at once


class Runs(NamedTuple):
    keys: Any  # ascending; -1 for a sample that reaches no cell
    order: Any  # the sample at each entry of `keys`
    bounds: Any  # the run of key k is from entry bounds[k] to before bounds[k + 1]
    factors: Any  # [samples, corners]: what each of a sample's cells gets of its gradient
    pieces: Any  # [slots, corners, channels]


def sorted_runs(keys: Tensor, key_count: int, factors: Tensor, channels: int, crowd: int) -> tuple[Runs, int]:
    """The runs, with their pieces still to be summed, and the number of slots that may hold one."""
    samples, corners = factors.shape
    keys, order = keys.sort(stable=True)
    every_key = torch.arange(key_count + 1, dtype=keys.dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every_key, out_int32=samples < 2**30)
    slots = cdiv(samples, crowd)
    runs = Runs(keys, order, bounds, factors, factors.new_empty(slots, corners, channels))
    return runs, slots if samples >= crowd else 0


@triton.jit
def direct_length(begin, end, crowd) -> tl.tensor:
    """How many of a run's samples its cells read for themselves: all or none."""
    return tl.where(end - begin >= crowd, 0, end - begin)


@triton.jit
def pieces_of(begin, end, CROWD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The number of a run's pieces, and their span, which grows with the run so that neither sum is long."""
    beyond = end - begin - CROWD
    shift = tl.where(beyond < 2048, 8 if CROWD > 128 else 7, tl.where(beyond < 8192, 8, 10))  # CROWD is at most 256
    return tl.where(beyond >= 0, (beyond >> shift) + 1, 0), 1 << shift


@triton.jit
def piece_of_run(entry, begin, end, CROWD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The range of the piece of a run whose first multiple of CROWD is `entry`. It is empty if there is none."""
    count, span = pieces_of(begin, end, CROWD)
    first = entry - ((entry - begin) & (span - 1))
    last = begin + (count - 1) * span
    used = (entry >= begin) & (entry - first < CROWD) & (first <= last)
    return first, tl.where(used, tl.where(first == last, end, first + span), first)


@triton.jit
def piece_at(runs, slot, CROWD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A slot's key, and the range of its piece's entries, which is empty if it has none."""
    entry = slot.to(runs.bounds.dtype.element_ty) * CROWD
    key = tl.load(runs.keys + entry)
    begin, end = tl.load(runs.bounds + key, key >= 0, 0), tl.load(runs.bounds + key + 1, key >= 0, 0)
    begin, end = piece_of_run(entry, begin, end, CROWD)
    return key, begin, end


@triton.jit
def sum_piece(
    runs, slot, begin, end, row_zero, row_stride, samples_per_row, first_row, channel, channels, CORNERS: tl.constexpr
) -> None:
    """Fills a block of a slot's channels.

    A sample's gradient is row `sample // samples_per_row - first_row` of a matrix, whose row 0 is at `row_zero`.
    """
    present = channel < channels
    zeros = tl.zeros((ENTRIES, channel.shape[0]), runs.factors.dtype.element_ty)
    totals = (zeros,) * CORNERS
    while begin < end:
        entry = begin + tl.arange(0, ENTRIES)[:, None]
        sample = tl.load(runs.order + entry, entry < end, 0)
        row = (sample.to(begin.dtype) // samples_per_row - first_row).to(tl.int64)
        grad = tl.load(row_zero[None, :] + row * row_stride, (entry < end) & present[None, :], 0).to(zeros.dtype)
        sums = ()
        for corner in tl.static_range(CORNERS):
            factor = tl.load(runs.factors + CORNERS * sample + corner, entry < end, 0)
            total = tl.where(factor != 0, tl.fma(factor, grad, totals[corner]), totals[corner])
            sums += (total,)  # type: ignore[assignment]
        totals = sums
        begin += ENTRIES
    for corner in tl.static_range(CORNERS):
        tl.store(runs.pieces + (slot * CORNERS + corner) * channels + channel, tl.sum(totals[corner], 0), present)


@triton.jit
def sum_of_pieces(runs, begins, ends, channel, channels, CROWD: tl.constexpr) -> tl.tensor:
    """[cells, channels]: the pieces of each cell's runs, added up. A cell is corner i of its i-th run."""
    CORNERS: tl.constexpr = len(begins)
    most = pieces_of(begins[0], ends[0], CROWD)[0]
    for corner in tl.static_range(1, CORNERS):
        most = tl.maximum(most, pieces_of(begins[corner], ends[corner], CROWD)[0])

    total = tl.zeros((most.shape[0], channel.shape[0]), runs.pieces.dtype.element_ty)
    lost, steps, step = tl.zeros_like(total), tl.max(most), 0
    while step < steps:
        term = -lost
        for corner in tl.static_range(CORNERS):
            count, span = pieces_of(begins[corner], ends[corner], CROWD)
            slot = tl.cdiv(begins[corner] + step * span, CROWD).to(tl.int64)
            source = (runs.pieces + (slot * CORNERS + corner) * channels)[:, None] + channel[None, :]
            term += tl.load(source, (step < count)[:, None] & (channel < channels)[None, :], 0)
        # Kahan's sum, since the number of pieces has no bound.
        summed = total + term
        total, lost = summed, tl.where(all_finite((summed,)), (summed - total) - term, 0)
        step += 1
    return total
