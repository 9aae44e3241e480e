"""Sorts the samples into bins, so that the gradient of the map that they read can be gathered.

A sample's bin is the first of its cells. Each head of each image is sorted by itself, by counting. The kernel of the
slopes counts the samples of each bin, and its last program turns the counts into places. Then each sample takes the
next place of its bin, and leaves a record there. A bin's records are a run. Only the order within it depends on timing.

Levels that overlap without being the same are tangled: a bin may then hold samples whose other cells differ.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.launch import kernel
from tritonops.kernels.deformable._samples import (
    TAPS,
    bin_of,
    load_level,
    load_places,
    load_weights,
    locate,
    own_rows,
    softmax_parts,
)

# A head's ledger is zeros at first. It has the programs that have counted, whether the levels are tangled, the gather's
# jobs that are claimed and finished, the bounds of the runs, and the bin at each SLOT-th place. The run of bin b is
# from bounds[b] to before bounds[b + 1]. The counts, which become bounds[1:], are aligned.
ARRIVED, TANGLED, CLAIMED, FINISHED, BOUNDS = map(tl.constexpr, (0, 1, 2, 3, 7))
SLOT = tl.constexpr(32)
SCANNED, LEVELS = tl.constexpr(2048), tl.constexpr(32)  # counts that are added up at once, and levels compared


def ledger_length(cells: int, samples: int) -> int:
    return (cells + samples // SLOT.value + 15) // 4 * 4


@triton.jit
def ledger_of(ledgers, image, head, geometry) -> tl.tensor:
    length = (geometry.cells + samples_of_a_head(geometry) // SLOT + 15) // 4 * 4  # as in `ledger_length`
    return ledgers + (image * geometry.heads + head) * length


@triton.jit
def samples_of_a_head(geometry) -> tl.tensor:
    return geometry.queries * geometry.levels * geometry.points


@triton.jit
def count_samples(ledger, cell, touches) -> None:
    tl.atomic_add(ledger + (BOUNDS + 1) + cell, 1, touches, sem="relaxed")


@triton.jit
def finish_counting(ledger, programs, geometry, FORM: tl.constexpr) -> None:
    """The last of a head's programs puts each run's beginning where its end belongs. Placing the samples moves it."""
    tl.debug_barrier()  # one thread reports for all
    arrived = tl.atomic_add(ledger + ARRIVED, 1, sem="acq_rel")
    tl.debug_barrier()
    if arrived == programs - 1:
        counts, length = ledger + (BOUNDS + 1), _padded_cells(geometry)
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
            tl.store(ledger + TANGLED, _tangled(geometry, FORM))


@triton.jit
def _tangled(geometry, FORM: tl.constexpr) -> tl.tensor:
    clashes, level = tl.zeros((LEVELS,), tl.int32), tl.full((), 1, tl.int32)
    while level < geometry.levels:
        start, height, width, _fits = load_level(geometry, level, FORM)
        first = 0
        while first < level:
            other = load_level(geometry, tl.minimum(first + tl.arange(0, LEVELS), level), FORM)
            overlap = tl.maximum(start, other[0]) < tl.minimum(start + height * width, other[0] + other[1] * other[2])
            clashes = tl.where(overlap & ((start != other[0]) | (height != other[1]) | (width != other[2])), 1, clashes)
            first += LEVELS
        level += 1
    return tl.max(clashes)


@kernel()
def place_samples_kernel(
    records, keys, ledgers, level_bits, geometry, places, weights, references, scale: tl.float64,
    FORM: tl.constexpr, SOFTMAX: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    """A record is the bits of `query << level_bits | level`, the weight, and the fractions down and across.

    A fraction is negated if its first cell is off the map, so that the bin's cell is its second. A product does that,
    since Triton 3.6's minus would lose the sign of 0.

    With `keys`, the records stay in the samples' order, and each gets its bin as a key to be sorted by.
    """
    owner = own_rows(tl.program_id(0), geometry.queries, geometry.heads, QUERIES)
    image, head, query = owner
    ledger = ledger_of(ledgers, image, head, geometry)
    first_place = (image * geometry.heads + head) * samples_of_a_head(geometry)
    softmax = softmax_parts(weights, owner, geometry, SOFTMAX, DTYPE) if SOFTMAX else ()
    level = tl.full((), 0, tl.int32)
    while level < geometry.levels:
        start, height, width, _fits = load_level(geometry, level, FORM)
        first_point = 0
        while first_point < geometry.points:
            point = first_point + tl.arange(0, POINTS)
            live = (query < geometry.queries)[:, None] & (point < geometry.points)[None, :]
            x, y = load_places(places, owner, level, point, live, geometry, DTYPE)
            weight = load_weights(weights, softmax, owner, level, point, live, geometry, DTYPE)
            rows, columns, _finite, _x_unit, _y_unit = locate(
                x, y, geometry, references, scale, owner, level, point, live, height, width, FORM
            )
            cell, touches = bin_of(rows, columns, start, width)
            place = tl.atomic_add(ledger + (BOUNDS + 1) + cell, 1, touches, sem="relaxed")
            tl.store(slot_bins(ledger, geometry) + place // SLOT, cell, touches & (place % SLOT == 0))
            if keys is not None:
                place = ((query * geometry.levels + level) * geometry.points)[:, None] + point[None, :]
                tl.store(keys + first_place + place, tl.where(touches, cell, geometry.cells), live)
            name = tl.broadcast_to((query << level_bits | level)[:, None], weight.shape)
            name = name.to(tl.int64 if weight.dtype == tl.float64 else tl.int32).to(DTYPE, bitcast=True)
            down, right = tl.where(rows[2], rows[1], rows[1] * -1), tl.where(columns[2], columns[1], columns[1] * -1)
            record = tl.reshape(tl.join(tl.join(name, down), tl.join(weight, right)), (QUERIES, POINTS, 4))
            tl.store(records + 4 * (first_place + place)[:, :, None] + tl.arange(0, 4), record, touches[:, :, None])
            first_point += POINTS
        level += 1


@triton.jit
def slot_bins(ledger, geometry) -> tl.tensor:
    return ledger + (BOUNDS + 1) + _padded_cells(geometry)


@triton.jit
def _padded_cells(geometry) -> tl.tensor:
    """So that the counts are read as vectors."""
    return (geometry.cells + 3) // 4 * 4


@triton.jit
def load_records(records, place, live) -> tuple[tl.tensor, ...]:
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
def cell_factor(weight, down, right, lower, further) -> tl.tensor:
    """What one of a bin's cells gets of a sample's gradient."""
    y_share, has_row = _share(down, lower)
    x_share, has_column = _share(right, further)
    return tl.where(has_row & has_column, y_share * x_share * weight, 0)
