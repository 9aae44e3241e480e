"""The gradient of the map that samples read: each cell adds up the runs of the bins around it, and is written once.

A run of CROWD or more samples is first summed in pieces, with a row for each of the bin's four cells. A piece's rows
are no larger than its records, and take their place. A job is the pieces of a few slots, and the launch's first
programs claim one each. A program whose cells need pieces claims any jobs that are left before it waits for them all,
so it waits only on programs that have started.

Tangled levels get no pieces, and a cell reads its runs once for each level.
"""

from typing import Any

import triton
import triton.language as tl

from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.deformable._runs import direct_length, piece_of_run, pieces_of
from tritonops.kernels.deformable._sample_bins import (
    BOUNDS,
    CLAIMED,
    FINISHED,
    SLOT,
    TANGLED,
    cell_factor,
    ledger_of,
    load_records,
    samples_of_a_head,
    slot_bins,
)
from tritonops.kernels.deformable._samples import as_rows, head_of, load_level, own_rows, read_rows, row_offset

CELLS, BAND = tl.constexpr(32), tl.constexpr(4)  # a program's cells, and the rows of the map that they lie in
SLOTS = tl.constexpr(8)  # of a job
SIDE_BY_SIDE = tl.constexpr(8)  # sums that a piece keeps for each cell
SHORT_SUM = tl.constexpr(64)  # steps between compensations


@kernel(threads=32, fusion=True, aligned=["grad"], unit=["grad.channel_stride"])
def gather_samples_kernel(
    value_grad, records, ledgers, blocks, level_bits, grad, geometry,
    FORM: tl.constexpr, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr,
    CROWD: tl.constexpr, PIECE_CHANNELS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """The last `blocks` programs each write a block of one head's cells, from the end, where the busy levels are.

    With no PIECE_CHANNELS there are no pieces.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    jobs, has_cells = tl.cdiv(samples_of_a_head(geometry), CROWD * SLOTS), program < blocks
    if has_cells:
        image, head, cell = own_rows(program, geometry.cells, geometry.heads, CELLS)
    else:  # only its image and head count
        image, head, cell = own_rows(program - blocks, jobs * CELLS, geometry.heads, CELLS)
    grad = as_rows(grad, geometry.queries, geometry.heads, HEAD_SIZE)
    ledger, rows = ledger_of(ledgers, image, head, geometry), head_of(grad, image, head)
    records += 4 * (image * geometry.heads + head) * samples_of_a_head(geometry)
    tangled = tl.load(ledger + TANGLED) != 0
    crowd = tl.where(tangled | (PIECE_CHANNELS == 0), 2**31 - 1, CROWD)

    own, above, crowded = (tl.zeros_like(cell),) * 3, (tl.zeros_like(cell),) * 3, tl.full((), 0, tl.int1)
    if has_cells:
        first_level = tl.full((), 0, tl.int32)
        cell, own, above = _runs_around(ledger, cell, first_level, geometry.levels, geometry, FORM, ~tangled)
        crowded = tl.max(tl.maximum(_longer(own), _longer(above))) >= crowd
    if PIECE_CHANNELS > 0:
        if crowded | ~(has_cells | tangled):
            job = tl.atomic_add(ledger + CLAIMED, 1, sem="relaxed")
            while job < jobs:
                channel = tl.arange(0, PIECE_CHANNELS)
                _sum_pieces(
                    job, ledger, records, level_bits, rows, grad, channel, geometry, HEAD_SIZE, WIDE, ENTRIES, CROWD
                )
                tl.debug_barrier()  # one thread reports for all
                tl.atomic_add(ledger + FINISHED, 1, sem="release")
                job = jobs
                if crowded:
                    job = tl.atomic_add(ledger + CLAIMED, 1, sem="relaxed")

    if has_cells:
        target = value_grad + ((image * geometry.cells + cell) * geometry.heads + head) * HEAD_SIZE
        level_mask = tl.where(tangled, (1 << level_bits) - 1, 0)
        for first_channel in range(0, HEAD_SIZE, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)
            total = tl.zeros((CELLS, CHANNELS), records.dtype.element_ty)
            recent, level = total, tl.full((), 0, tl.int32)
            while level < tl.where(tangled, geometry.levels, 1):
                if tangled:
                    _cell, own, above = _runs_around(ledger, cell, level, level + 1, geometry, FORM, ~tangled)
                total, recent = _add_short_runs(
                    total, recent, records, own, above, crowd, level, level_mask, level_bits, rows, grad, channel,
                    HEAD_SIZE, WIDE,
                )  # fmt: skip
                level += 1
            if crowded:
                while tl.atomic_add(ledger + FINISHED, 0, sem="acquire") < jobs:
                    pass
                tl.debug_barrier()
                total, recent = _add_pieces(total, recent, records, own, above, channel, HEAD_SIZE, CROWD)
            stored = (cell < geometry.cells)[:, None] & (channel < HEAD_SIZE)[None, :]
            tl.store(target[:, None] + channel[None, :], total + recent, stored)


@triton.jit
def _runs_around(ledger, cell, level, end_level, geometry, FORM: tl.constexpr, in_bands) -> tuple[Any, ...]:
    """The cells; the three bounds of the runs on the left of each and at it; and those of the two runs above them.

    The runs are empty for a cell that lies in none of the levels from `level` to before `end_level`.

    `in_bands`, a level's cells are counted down the columns of each BAND rows, so that a block shares more samples.
    """
    within, width, remaining = tl.zeros_like(cell), tl.zeros_like(cell), tl.zeros_like(cell)
    while level < end_level:
        start, height, level_width, _fits = load_level(geometry, level, FORM)
        beyond = start + height * level_width - cell
        inside = (cell >= start) & (beyond > 0)
        within, width = tl.where(inside, cell - start, within), tl.where(inside, level_width, width)
        remaining = tl.where(inside, beyond, remaining)
        level = tl.where(tl.min(width) > 0, end_level, level + 1)
    in_band = within % tl.maximum(width * BAND, 1)
    whole_band = in_bands & (in_band + remaining >= width * BAND)
    step = tl.where(whole_band, (in_band & (BAND - 1)) * width + in_band // BAND - in_band, 0)
    cell, within, in_band = cell + step, within + step, in_band + step
    has_left, bounds = in_band > 0, ledger + BOUNDS + cell
    for row in tl.static_range(1, BAND):
        has_left &= in_band != row * width
    has_above = (width > 0) & (within >= width)
    return cell, _two_runs(bounds, width > 0, has_left), _two_runs(bounds - width, has_above, has_left)


@triton.jit
def _two_runs(bounds, live, has_left) -> tuple[tl.tensor, ...]:
    middle = tl.load(bounds, live, 0)
    return tl.where(has_left, tl.load(bounds - 1, live, 0), middle), middle, tl.load(bounds + 1, live, 0)


@triton.jit
def _longer(runs) -> tl.tensor:
    return tl.maximum(runs[1] - runs[0], runs[2] - runs[1])


@triton.jit
def _add_short_runs(
    total, recent, records, own, above, crowd, level, level_mask, level_bits, rows, grad, channel,
    HEAD_SIZE: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A cell's sum is `total + recent`. A step adds one sample to each cell, and loads the next one's record."""
    place, own_end = own[1] - direct_length(own[0], own[1], crowd), own[1] + direct_length(own[1], own[2], crowd)
    above_first = above[1] - direct_length(above[0], above[1], crowd)
    own_length = own_end - place
    length = own_length + above[1] + direct_length(above[1], above[2], crowd) - above_first
    place = tl.where(own_length > 0, place, above_first)
    name, weight, down, right = load_records(records, place, length > 0)
    steps, step = tl.max(length), 0
    while step < steps:
        pause = tl.minimum(step + SHORT_SUM, steps)
        while step < pause:
            lower = step >= own_length
            factor = cell_factor(weight, down, right, lower, place < tl.where(lower, above[1], own[1]))
            factor = tl.where(name & level_mask == level, factor, 0)
            offset = row_offset(grad, name >> level_bits, factor != 0, WIDE)
            step += 1
            place = tl.where(step == own_length, above_first, place + 1)
            name, weight, down, right = load_records(records, place, step < length)
            recent = tl.fma(factor[:, None], read_rows(rows, grad, offset, channel, HEAD_SIZE).to(total.dtype), recent)
        if step < steps:
            total, recent = add_compensated(total, 0, recent)
    return total, recent


@triton.jit
def _add_pieces(
    total, lost, records, own, above, channel, HEAD_SIZE: tl.constexpr, CROWD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A cell is corner i of its i-th run. A step adds one piece to each cell."""
    begins, ends = (own[1], own[0], above[1], above[0]), (own[2], own[1], above[2], above[1])
    pieces = tl.zeros_like(own[0])
    for corner in tl.static_range(4):
        pieces += pieces_of(begins[corner], ends[corner], CROWD)[0]
    steps, step = tl.max(pieces), 0
    while step < steps:
        place, row, piece = tl.zeros_like(pieces), tl.zeros_like(pieces), tl.zeros_like(pieces) + step
        for corner in tl.static_range(4):
            count, span = pieces_of(begins[corner], ends[corner], CROWD)
            place, row = tl.where(piece >= 0, begins[corner] + piece * span, place), tl.where(piece >= 0, corner, row)
            piece -= count
        source = records + (4 * place.to(tl.int64) + row * HEAD_SIZE)[:, None] + channel[None, :]
        present = (step < pieces)[:, None] & (channel < HEAD_SIZE)[None, :]
        total, lost = add_compensated(total, lost, tl.load(source, present, 0, cache_modifier=".cg"))
        step += 1
    return total, lost


@triton.jit
def _sum_pieces(
    job, ledger, records, level_bits, rows, grad, channel, geometry,
    HEAD_SIZE: tl.constexpr, WIDE: tl.constexpr, ENTRIES: tl.constexpr, CROWD: tl.constexpr,
) -> None:  # fmt: skip
    """`channel` has all the channels, since a piece overwrites what it read."""
    entry = (job * SLOTS + tl.arange(0, SLOTS)) * CROWD
    cell = tl.load(slot_bins(ledger, geometry) + entry // SLOT, entry < samples_of_a_head(geometry), 0)
    bounds = ledger + BOUNDS + cell
    begins, ends = piece_of_run(entry, tl.load(bounds), tl.load(bounds + 1), CROWD)
    begins = tl.where(begins < ends, begins, -1)
    begin = tl.max(begins)
    while begin >= 0:
        end = tl.max(tl.where(begins == begin, ends, 0))
        sums = _sum_piece(records, begin, end, level_bits, rows, grad, channel, HEAD_SIZE, WIDE, ENTRIES, False)
        whole = tl.sum(sums[0] + sums[1] + sums[2] + sums[3])
        if whole != whole:
            sums = _sum_piece(records, begin, end, level_bits, rows, grad, channel, HEAD_SIZE, WIDE, SIDE_BY_SIDE, True)
        tl.debug_barrier()
        for corner in tl.static_range(4):
            tl.store(records + 4 * begin.to(tl.int64) + corner * HEAD_SIZE + channel, sums[corner], channel < HEAD_SIZE)
        begins = tl.where(begins == begin, -1, begins)
        begin = tl.max(begins)


@triton.jit
def _sum_piece(
    records, begin, end, level_bits, rows, grad, channel,
    HEAD_SIZE: tl.constexpr, WIDE: tl.constexpr, ENTRIES: tl.constexpr, CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A row for each cell. Unless it is `CAREFUL`, an infinite gradient makes NaN in a cell that gets none of it."""
    DTYPE: tl.constexpr = records.dtype.element_ty
    SHAPE: tl.constexpr = (ENTRIES // SIDE_BY_SIDE, SIDE_BY_SIDE)
    totals = (tl.zeros((SIDE_BY_SIDE, channel.shape[0]), DTYPE),) * 4
    while begin < end:
        place = begin + tl.arange(0, ENTRIES)
        name, weight, down, right = load_records(records, place, place < end)
        offset = tl.reshape(row_offset(grad, name >> level_bits, place < end, WIDE), SHAPE)
        upstream = read_rows(rows, grad, offset, channel, HEAD_SIZE).to(DTYPE)
        sums = ()
        for corner in tl.static_range(4):
            lower, further = tl.full((), corner // 2, tl.int1), tl.full((), corner % 2, tl.int1)
            factor = tl.reshape(cell_factor(weight, down, right, lower, further), SHAPE)[:, :, None]
            terms = factor * (tl.where(factor != 0, upstream, 0) if CAREFUL else upstream)
            sums += (totals[corner] + tl.sum(terms, 0),)  # type: ignore[assignment]
        totals = sums  # type: ignore[assignment]
        begin += ENTRIES
    return tl.sum(totals[0], 0), tl.sum(totals[1], 0), tl.sum(totals[2], 0), tl.sum(totals[3], 0)
