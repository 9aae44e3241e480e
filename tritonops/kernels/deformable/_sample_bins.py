"""The gradient of the map that samples read, as a gather: the samples are sorted into bins, and each cell sums its own.

A sample's bin is the first of its cells, and each head of each image is sorted by itself, by counting:

1. The kernel of the slopes counts the samples of each bin. Its last program turns the counts into places.
2. Each sample takes the next place of its bin, and leaves a record there. The records of a bin are a run.
3. A run of CROWD or more is summed in pieces, with a row for each of the bin's four cells. A piece's rows are no larger
   than its records, and take their place.
4. Each cell adds up the short runs and the pieces of the four bins around it, and is written once.

Only the order within a run depends on timing.

Levels that overlap without being the same are tangled: a bin may then hold samples whose other cells differ. They get no
pieces, and a cell reads its runs once for each level.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite
from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start
from tritonops.kernels.deformable._runs import direct_length, piece_at, pieces_of
from tritonops.kernels.deformable._samples import (
    TAPS,
    bin_of,
    head_of,
    load_level,
    load_places,
    load_weights,
    locate,
    own_rows,
    read_rows,
    row_offset,
    softmax_parts,
)

# A head's ledger is zeros at first. It has the programs that have counted, whether the levels are tangled, the bounds
# of the runs, and the bin at each SLOT-th place. The run of bin b is from bounds[b] to before bounds[b + 1].
ARRIVED, TANGLED, BOUNDS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)
SLOT = tl.constexpr(32)
SCANNED = tl.constexpr(2048)  # counts at once
SHORT_SUM = tl.constexpr(64)  # steps between compensations
SLOTS = tl.constexpr(8)
SIDE_BY_SIDE = tl.constexpr(8)
LEVELS = tl.constexpr(32)  # that are compared at once


def ledger_length(cells: int, samples: int) -> int:
    return (cells + samples // SLOT.value + 8) // 4 * 4


@triton.jit
def ledger_of(ledgers, image, head, sizes) -> tl.tensor:
    return ledgers + (image * sizes.heads + head) * ((sizes.cells + _samples(sizes) // SLOT + 8) // 4 * 4)


@triton.jit
def _samples(sizes) -> tl.tensor:
    """Of one head of one image."""
    return sizes.queries * sizes.levels * sizes.points


@triton.jit
def count_samples(ledger, cell, touches) -> None:
    tl.atomic_add(ledger + (BOUNDS + 1) + cell, 1, touches, sem="relaxed")


@triton.jit
def finish_counting(ledger, programs, geometry, sizes, FORM: tl.constexpr) -> None:
    """The last of a head's programs puts each run's beginning where its end belongs. Placing the samples moves it."""
    tl.debug_barrier()  # one thread reports for all
    arrived = tl.atomic_add(ledger + ARRIVED, 1, sem="acq_rel")
    tl.debug_barrier()
    if arrived == programs - 1:
        counts, length = ledger + (BOUNDS + 1), (sizes.cells + 3) // 4 * 4
        cell, placed = tl.arange(0, SCANNED), 0
        count = tl.load(counts + cell, cell < length, 0, cache_modifier=".cg")
        first = 0
        while first < length:
            cell = first + tl.arange(0, SCANNED)
            following = tl.load(counts + cell + SCANNED, cell + SCANNED < length, 0, cache_modifier=".cg")
            tl.store(counts + cell, placed + tl.cumsum(count, 0) - count, cell < length)
            placed += tl.sum(count)
            count = following
            first += SCANNED
        if FORM != TAPS:
            tl.store(ledger + TANGLED, _tangled(geometry, sizes, FORM))


@triton.jit
def _tangled(geometry, sizes, FORM: tl.constexpr) -> tl.tensor:
    clashes, level = tl.zeros((LEVELS,), tl.int32), tl.full((), 1, tl.int32)
    while level < sizes.levels:
        start, height, width, _fits = load_level(geometry, level, sizes.cells, FORM)
        first = 0
        while first < level:
            other = load_level(geometry, tl.minimum(first + tl.arange(0, LEVELS), level), sizes.cells, FORM)
            overlap = tl.maximum(start, other[0]) < tl.minimum(start + height * width, other[0] + other[1] * other[2])
            clashes = tl.where(overlap & ((start != other[0]) | (height != other[1]) | (width != other[2])), 1, clashes)
            first += LEVELS
        level += 1
    return tl.max(clashes)


@kernel()
def place_samples_kernel(
    records, keys, ledgers, level_bits, geometry, places, weights, references, scale: tl.float64, sizes,
    FORM: tl.constexpr, SOFTMAX: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    """A record is the bits of `query << level_bits | level`, the weight, and the fractions down and across.

    A fraction is negated if its first cell is off the map, so that the bin's cell is its second.

    With `keys`, the records stay in the samples' order, and each gets its bin as a key to be sorted by.
    """
    owner = own_rows(sizes.queries, sizes.heads, QUERIES)
    image, head, query = owner
    ledger, first_place = ledger_of(ledgers, image, head, sizes), (image * sizes.heads + head) * _samples(sizes)
    softmax = softmax_parts(weights, owner, sizes, DTYPE) if SOFTMAX else ()
    level = tl.full((), 0, tl.int32)
    while level < sizes.levels:
        start, height, width, _fits = load_level(geometry, level, sizes.cells, FORM)
        first_point = 0
        while first_point < sizes.points:
            point = first_point + tl.arange(0, POINTS)
            live = (query < sizes.queries)[:, None] & (point < sizes.points)[None, :]
            x, y = load_places(places, owner, level, point, live, sizes, DTYPE)
            weight = load_weights(weights, softmax, owner, level, point, live, sizes, DTYPE)
            rows, columns, _finite, _x_unit, _y_unit = locate(
                x, y, geometry, references, scale, owner, level, point, live, height, width, sizes, FORM
            )
            cell, touches = bin_of(rows, columns, start, width)
            place = tl.atomic_add(ledger + (BOUNDS + 1) + cell, 1, touches, sem="relaxed")
            tl.store(_slots(ledger, sizes) + place // SLOT, cell, touches & (place % SLOT == 0))
            if keys is not None:
                place = ((query * sizes.levels + level) * sizes.points)[:, None] + point[None, :]
                tl.store(keys + first_place + place, tl.where(touches, cell, sizes.cells), live)
            name = tl.broadcast_to((query << level_bits | level)[:, None], weight.shape)
            name = name.to(tl.int64 if tl.float64 == DTYPE else tl.int32).to(DTYPE, bitcast=True)
            down, right = tl.where(rows[2], rows[1], rows[1] * -1), tl.where(columns[2], columns[1], columns[1] * -1)
            record = tl.reshape(tl.join(tl.join(name, down), tl.join(weight, right)), (QUERIES, POINTS, 4))
            tl.store(records + 4 * (first_place + place)[:, :, None] + tl.arange(0, 4), record, touches[:, :, None])
            first_point += POINTS
        level += 1


@triton.jit
def _slots(ledger, sizes) -> tl.tensor:
    return ledger + (BOUNDS + 1) + sizes.cells


@triton.jit
def _load_records(records, place, live) -> tuple[tl.tensor, ...]:
    """Their names, weights and fractions. Those that aren't `live` are zeros."""
    record = tl.load(records + 4 * place.to(tl.int64)[:, None] + tl.arange(0, 4), live[:, None], 0)
    name_and_down, weight_and_right = tl.split(tl.reshape(record, (place.shape[0], 2, 2)))
    name, down = tl.split(name_and_down)
    weight, right = tl.split(weight_and_right)
    return _bits(name).to(tl.int32), weight, down, right


@triton.jit
def _bits(number) -> tl.tensor:
    return number.to(tl.int64 if number.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def _share(fraction, second) -> tuple[tl.tensor, ...]:
    """Of the bin's cell along an axis, or of the `second`, which follows it; and whether the sample has that cell."""
    negated = _bits(fraction) < 0
    return tl.where(second | negated, tl.abs(fraction), 1 - fraction), ~(second & negated)


@triton.jit
def _factor(weight, down, right, lower, further) -> tl.tensor:
    """What one of a bin's cells gets of a sample's gradient."""
    y_share, has_row = _share(down, lower)
    x_share, has_column = _share(right, further)
    return tl.where(has_row & has_column, y_share * x_share * weight, 0)


@kernel(threads=32, fusion=True, aligned=["grad"], unit=["grad.channel_stride"])
def sum_pieces_kernel(
    records, ledgers, level_bits, grad, sizes,
    HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr, ENTRIES: tl.constexpr, CROWD: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the pieces of SLOTS slots. A block has all the channels, since a piece overwrites what it read."""
    maps, first_slot = list_and_start(_samples(sizes) // CROWD, SLOTS)
    ledger, entry = ledger_of(ledgers, 0, maps, sizes), (first_slot + tl.arange(0, SLOTS)) * CROWD
    bounds = ledger + BOUNDS + tl.load(_slots(ledger, sizes) + entry // SLOT, entry < _samples(sizes), 0)
    begins, ends = piece_at(entry, tl.load(bounds), tl.load(bounds + 1), CROWD)
    begins = tl.where((begins < ends) & (tl.load(ledger + TANGLED) == 0), begins, -1)
    records += 4 * maps * _samples(sizes)
    rows, channel = head_of(grad, maps // sizes.heads, maps % sizes.heads), tl.arange(0, CHANNELS)
    begin = tl.max(begins)
    while begin >= 0:
        end = tl.max(tl.where(begins == begin, ends, 0))
        sums = _sum_piece(records, begin, end, level_bits, rows, grad, channel, HEAD_SIZE, WIDE, ENTRIES, False)
        if tl.max(tl.where(all_finite(sums), 0, 1)) != 0:
            sums = _sum_piece(records, begin, end, level_bits, rows, grad, channel, HEAD_SIZE, WIDE, ENTRIES, True)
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
        name, weight, down, right = _load_records(records, place, place < end)
        offset = tl.reshape(row_offset(grad, name >> level_bits, place < end, WIDE), SHAPE)
        upstream = read_rows(rows, grad, offset, channel, HEAD_SIZE).to(DTYPE)
        sums = ()
        for corner in tl.static_range(4):
            lower, further = tl.full((), corner // 2, tl.int1), tl.full((), corner % 2, tl.int1)
            factor = tl.reshape(_factor(weight, down, right, lower, further), SHAPE)[:, :, None]
            terms = factor * (tl.where(factor != 0, upstream, 0) if CAREFUL else upstream)
            sums += (totals[corner] + tl.sum(terms, 0),)  # type: ignore[assignment]
        totals = sums
        begin += ENTRIES
    return tl.sum(totals[0], 0), tl.sum(totals[1], 0), tl.sum(totals[2], 0), tl.sum(totals[3], 0)


@kernel(threads=32, aligned=["grad"], unit=["grad.channel_stride"])
def gather_samples_kernel(
    value_grad, records, ledgers, level_bits, grad, geometry, sizes,
    FORM: tl.constexpr, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, WIDE: tl.constexpr,
    CELLS: tl.constexpr, CROWD: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of one head's cells."""
    DTYPE: tl.constexpr = records.dtype.element_ty
    image, head, cell = own_rows(sizes.cells, sizes.heads, CELLS)
    ledger, rows = ledger_of(ledgers, image, head, sizes), head_of(grad, image, head)
    records += 4 * (image * sizes.heads + head) * _samples(sizes)
    value_grad += ((image * sizes.cells + cell) * sizes.heads + head) * HEAD_SIZE
    tangled = tl.load(ledger + TANGLED) != 0
    crowd, level_mask = tl.where(tangled, 2**31 - 1, CROWD), tl.where(tangled, (1 << level_bits) - 1, 0)

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        total = tl.zeros((CELLS, CHANNELS), DTYPE)
        recent, level = total, tl.full((), 0, tl.int32)
        while level < sizes.levels:
            next_level = tl.where(tangled, level + 1, sizes.levels)
            own, above = _runs_around(ledger, cell, level, next_level, geometry, sizes, FORM)
            own_first, above_first = (
                own[1] - direct_length(own[0], own[1], crowd),
                above[1] - direct_length(above[0], above[1], crowd),
            )
            own_length = own[1] + direct_length(own[1], own[2], crowd) - own_first
            length = own_length + above[1] + direct_length(above[1], above[2], crowd) - above_first
            steps, step = tl.max(length), tl.full((), 0, tl.int32)
            name, weight, down, right = _load_records(
                records, tl.where(own_length > 0, own_first, above_first), length > 0
            )
            while step < steps:
                pause = tl.minimum(step + SHORT_SUM, steps)
                while step < pause:
                    lower = step >= own_length
                    place = tl.where(lower, above_first - own_length, own_first) + step
                    factor = _factor(weight, down, right, lower, place < tl.where(lower, above[1], own[1]))
                    factor = tl.where(name & level_mask == level, factor, 0)
                    offset = row_offset(grad, name >> level_bits, factor != 0, WIDE)
                    step += 1
                    place = tl.where(step >= own_length, above_first - own_length, own_first) + step
                    name, weight, down, right = _load_records(records, place, step < length)
                    recent = tl.fma(factor[:, None], read_rows(rows, grad, offset, channel, HEAD_SIZE).to(DTYPE), recent)
                if step < steps:
                    total, recent = add_compensated(total, 0, recent)
            longest = tl.maximum(
                tl.maximum(own[1] - own[0], own[2] - own[1]), tl.maximum(above[1] - above[0], above[2] - above[1])
            )
            if tl.max(longest) >= crowd:
                total, recent = _add_pieces(total, recent, records, own, above, channel, HEAD_SIZE, CROWD)
            level = next_level
        stored = (cell < sizes.cells)[:, None] & (channel < HEAD_SIZE)[None, :]
        tl.store(value_grad[:, None] + channel[None, :], total + recent, stored)


@triton.jit
def _runs_around(ledger, cell, level, next_level, geometry, sizes, FORM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each cell within some levels, three bounds: of the runs on its left and at itself, and of those above them."""
    within, width = tl.zeros_like(cell), tl.zeros_like(cell)
    while level < next_level:
        start, height, level_width, _fits = load_level(geometry, level, sizes.cells, FORM)
        inside = (cell >= start) & (cell < start + height * level_width)
        within, width = tl.where(inside, cell - start, within), tl.where(inside, level_width, width)
        level += 1
    has_left, bounds = within % tl.maximum(width, 1) > 0, ledger + BOUNDS + cell
    return _two_runs(bounds, width > 0, has_left), _two_runs(bounds - width, (width > 0) & (within >= width), has_left)


@triton.jit
def _two_runs(bounds, live, has_left) -> tuple[tl.tensor, ...]:
    return (
        tl.load(tl.where(has_left, bounds - 1, bounds), live, 0),
        tl.load(bounds, live, 0),
        tl.load(bounds + 1, live, 0),
    )


@triton.jit
def _add_pieces(
    total, lost, records, own, above, channel, HEAD_SIZE: tl.constexpr, CROWD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A cell is corner i of its i-th run."""
    begins, ends = (own[1], own[0], above[1], above[0]), (own[2], own[1], above[2], above[1])
    for corner in tl.static_range(4):
        count, span = pieces_of(begins[corner], ends[corner], CROWD)
        steps, step = tl.max(count), 0
        while step < steps:
            piece = tl.where(step < count, begins[corner] + step * span, -1)[:, None]
            source = records + 4 * piece.to(tl.int64) + (corner * HEAD_SIZE + channel)[None, :]
            total, lost = add_compensated(
                total, lost, tl.load(source, (piece >= 0) & (channel < HEAD_SIZE)[None, :], 0)
            )
            step += 1
    return total, lost
