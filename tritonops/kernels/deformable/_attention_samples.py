"""The kernels of deformable attention. A sample is one point of one query, head and level.

A program takes consecutive queries of one head. In an encoder they are neighbours on the map, so they share the cells
that they read. Blocks are [queries, points, channels], and a cell's channels are one coalesced access.

The head size is a `constexpr`, unlike other sizes: a model fixes it, and knowing it removes a loop and its masks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops._core.dtypes import EXACT_CELLS
from tritonops.kernels.common.arithmetic import all_finite
from tritonops.kernels.common.exact import add_compensated, product_error
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.deformable._attention_crowds import TERMS, clear_share, ledger_parts

MAX_SIDE = tl.constexpr(EXACT_CELLS)
OFF_MAP = tl.constexpr(-2.0)  # a location this far out touches no cell of any map


class Rows(NamedTuple):
    """[images, cells or queries, heads, channels]."""

    data: Any
    image_stride: Any
    row_stride: Any
    head_stride: Any
    channel_stride: Any


class Samples(NamedTuple):
    """[images, queries, heads, levels, points], and for locations (x, y). A contiguous tensor comes bare instead."""

    data: Any
    image_stride: Any
    query_stride: Any
    head_stride: Any
    level_stride: Any
    point_stride: Any
    axis_stride: Any = 0


class Levels(NamedTuple):
    shapes: Any
    starts: Any
    strict: Any  # 1 if a sample counts only where it is finite and past -1, as in MMCV
    shape_stride: Any
    side_stride: Any
    start_stride: Any


class Sizes(NamedTuple):
    cells: Any
    queries: Any
    heads: Any
    levels: Any
    points: Any


# A program is one warp, so that no barrier waits for another. There is no fusion: a sample's cells are a decision.
@kernel(threads=32, aligned=["value"], unit=["value.channel_stride"])
def attend_kernel(
    out, value, levels, locations, weights, sizes,
    HEAD_SIZE: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
    LONG: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of `out`. The points keep their own sums through all levels, and are added up once.

    If those sums are `LONG`, they are compensated.
    """
    image, head, query = _own_queries(sizes, QUERIES)
    maps, real = head_of(value, image, head), query < sizes.queries
    out += ((image * sizes.queries + query) * sizes.heads + head) * HEAD_SIZE

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        total = tl.zeros((QUERIES, POINTS, CHANNELS), DTYPE)
        lost = total
        level = tl.full((), 0, tl.int64)
        while level < sizes.levels:
            start, height, width, fits = _load_level(levels, level, sizes.cells)
            first_point = 0
            while first_point < sizes.points:
                point = first_point + tl.arange(0, POINTS)
                place, live = (image, query, head, level, point), real[:, None] & (point < sizes.points)[None, :]
                x, y, weight = _load_samples(locations, weights, place, sizes, live, DTYPE)
                weight = tl.where(all_finite((x, y)), weight, tl.where(levels.strict != 0, 0.0, float("nan")))
                weight = tl.where(fits, weight, float("nan"))
                cell, on_map, down, right = _locate(x, y, start, height, width, levels.strict)
                shares = _shares(down, right)
                for corner in tl.static_range(4):
                    found = read_rows(maps, value, cell[corner], on_map[corner], channel, present).to(DTYPE)
                    factor = (shares[corner] * weight)[:, :, None]
                    if LONG:
                        total, lost = add_compensated(total, lost, factor * found)
                    else:
                        total = tl.fma(factor, found, total)
                first_point += POINTS
            level += 1
        tl.store(out[:, None] + channel[None, :], tl.sum(total, 1), real[:, None] & present[None, :])


@kernel(threads=32, aligned=["sum_values", "spare_values"])
def attend_count_kernel(
    sums, crowds, sum_values, spare_values, programs, levels, locations, weights, sizes,
    DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    """The first `programs` draw the samples' tickets. Clearing the sums is bound by memory, and hides that."""
    clear_share(sums, sum_values)
    clear_share(crowds.spares, spare_values)
    if tl.program_id(0) < programs:
        image, head, query = _own_queries(sizes, QUERIES)
        counts = ledger_parts(crowds)[0] + (image * sizes.heads + head) * sizes.cells
        level = tl.full((), 0, tl.int64)
        while level < sizes.levels:
            start, height, width, _fits = _load_level(levels, level, sizes.cells)
            first_point = 0
            while first_point < sizes.points:
                point = first_point + tl.arange(0, POINTS)
                place = image, query, head, level, point
                live = (query < sizes.queries)[:, None] & (point < sizes.points)[None, :]
                x, y, _weight = _load_samples(locations, weights, place, sizes, live, DTYPE)
                cell, on_map, _down, _right = _locate(x, y, start, height, width, levels.strict)
                used = _by_corner(on_map)
                ticket = tl.atomic_add(counts + _by_corner(cell), 1, used, sem="relaxed")
                tl.store(crowds.tickets + 4 * _flat_index(place, sizes)[:, :, None] + tl.arange(0, 4), ticket, used)
                first_point += POINTS
            level += 1


@triton.jit
def _by_corner(four) -> tl.tensor:
    """As one block, in which neighbouring counters are one access."""
    corner = tl.arange(0, 4)[None, None, :]
    upper = tl.where(corner == 0, four[0][:, :, None], four[1][:, :, None])
    return tl.where(corner < 2, upper, tl.where(corner == 2, four[2][:, :, None], four[3][:, :, None]))


@kernel(threads=32, aligned=["grad", "value"], unit=["grad.channel_stride", "value.channel_stride"])
def attend_backward_kernel(
    value_grad, crowds, location_grad, weight_grad, keys, factors, grad, value, levels, locations, weights, sizes,
    HEAD_SIZE: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of locations and weights, and adds atomically to `value_grad`. Any may be None.

    With `crowds`, a term whose ticket is late goes to a spare row instead.

    For `attend_gather_kernel` it can instead note each sample's upper and lower pair of cells: their `factors`, and as
    a key the right one's place in [images, heads, cells + 1]. A pair that is off the map gets -1.
    """
    image, head, query = _own_queries(sizes, QUERIES)
    maps, real = head_of(value, image, head), query < sizes.queries
    grad_rows = head_of(grad, image, head) + query * grad.row_stride

    level = tl.full((), 0, tl.int64)
    while level < sizes.levels:
        start, height, width, fits = _load_level(levels, level, sizes.cells)
        first_point = 0
        while first_point < sizes.points:
            point = first_point + tl.arange(0, POINTS)
            place, live = (image, query, head, level, point), real[:, None] & (point < sizes.points)[None, :]
            x, y, weight = _load_samples(locations, weights, place, sizes, live, DTYPE)
            cell, on_map, down, right = _locate(x, y, start, height, width, levels.strict)
            shares = _shares(down, right)
            sample = _flat_index(place, sizes)

            if location_grad is not None or weight_grad is not None:
                weight_slope, x_slope, y_slope = _slopes(
                    grad_rows, grad, real, maps, value, cell, on_map, down, right, HEAD_SIZE, CHANNELS
                )
                if weight_grad is not None:
                    tl.store(weight_grad + sample, weight_slope, live)
                if location_grad is not None:
                    valid = all_finite((x, y)) & fits
                    tl.store(location_grad + 2 * sample, tl.where(valid, x_slope * (weight * width), 0), live)
                    tl.store(location_grad + 2 * sample + 1, tl.where(valid, y_slope * (weight * height), 0), live)
            if value_grad is not None:
                sums = value_grad + (image * sizes.cells * sizes.heads + head) * HEAD_SIZE
                for corner in tl.static_range(4):
                    factor = tl.where(on_map[corner], shares[corner] * weight, 0)
                    if crowds is not None:
                        turn = tl.load(crowds.tickets + 4 * sample + corner, on_map[corner], 0) // TERMS
                        if tl.max(turn) > 0:
                            firsts = ledger_parts(crowds)[1] + (image * sizes.heads + head) * sizes.cells
                            spare = (tl.load(firsts + cell[corner], turn > 0, 0) + turn - 1).to(tl.int64)
                            spares, late = crowds.spares + spare * HEAD_SIZE, tl.where(turn > 0, factor, 0)
                            _add_to_rows(spares, late, grad_rows, grad, real, HEAD_SIZE, CHANNELS)
                        factor = tl.where(turn > 0, 0, factor)
                    rows = sums + cell[corner].to(tl.int64) * sizes.heads * HEAD_SIZE
                    _add_to_rows(rows, factor, grad_rows, grad, real, HEAD_SIZE, CHANNELS)
            if keys is not None:
                for corner in tl.static_range(4):
                    tl.store(factors + 4 * sample + corner, tl.where(on_map[corner], shares[corner] * weight, 0), live)
                for pair in tl.static_range(2):
                    key = (image * sizes.heads + head) * (sizes.cells + 1) + cell[2 * pair + 1]
                    tl.store(keys + 2 * sample + pair, tl.where(on_map[2 * pair] | on_map[2 * pair + 1], key, -1), live)
            first_point += POINTS
        level += 1


@triton.jit
def _add_to_rows(rows, factor, grad_rows, grad, live, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr) -> None:
    """Adds `factor` times its query's upstream gradient to each sample's row."""
    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        terms = factor[:, :, None] * _upstream(grad_rows, grad, live, channel, present).to(factor.dtype)
        tl.atomic_add(rows[:, :, None] + channel, terms, (factor != 0)[:, :, None] & present, sem="relaxed")


@triton.jit
def head_of(rows, image, head) -> tl.tensor:
    return rows.data + (image * rows.image_stride + head * rows.head_stride)


@triton.jit
def _own_queries(sizes, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's image, head and queries, in 64 bits. The heads of a block of queries run side by side."""
    block, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    blocks = tl.cdiv(sizes.queries, QUERIES)
    query = block % blocks * QUERIES + tl.arange(0, QUERIES)
    return (block // blocks).to(tl.int64), head.to(tl.int64), query.to(tl.int64)


@triton.jit
def _load_level(levels, level, cells) -> tuple[tl.tensor, ...]:
    """A level's first cell, height and width, and whether it lies within the cells. If not, it is made empty."""
    height = tl.load(levels.shapes + level * levels.shape_stride).to(tl.int64)
    width = tl.load(levels.shapes + level * levels.shape_stride + levels.side_stride).to(tl.int64)
    start = tl.load(levels.starts + level * levels.start_stride).to(tl.int64)
    fits = ((height | width | start) >= 0) & (height <= MAX_SIDE) & (width <= MAX_SIDE)
    height, width = height.to(tl.int32), width.to(tl.int32)
    fits &= start <= cells - height.to(tl.int64) * width
    return start.to(tl.int32), tl.where(fits, height, 0), tl.where(fits, width, 0), fits


@triton.jit
def _load_samples(locations, weights, place, sizes, live, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The x, y and weight of each query's points. Those that aren't `live` are off the map and weigh nothing."""
    if isinstance(locations, tl.tensor):
        first, step = locations + 2 * _flat_index(place, sizes), 1
    else:
        first, step = _addresses(locations, place), locations.axis_stride
    weight = weights + _flat_index(place, sizes) if isinstance(weights, tl.tensor) else _addresses(weights, place)
    x, y = tl.load(first, live, other=OFF_MAP), tl.load(first + step, live, other=OFF_MAP)
    return x.to(DTYPE), y.to(DTYPE), tl.load(weight, live, other=0).to(DTYPE)


@triton.jit
def _flat_index(place, sizes) -> tl.tensor:
    image, query, head, level, point = place
    lists = ((image * sizes.queries + query) * sizes.heads + head) * sizes.levels + level
    return (lists * sizes.points)[:, None] + point[None, :]


@triton.jit
def _addresses(samples, place) -> tl.tensor:
    image, query, head, level, point = place
    lists = samples.data + (image * samples.image_stride + head * samples.head_stride + query * samples.query_stride)
    return lists[:, None] + (level * samples.level_stride + point.to(tl.int64) * samples.point_stride)[None, :]


@triton.jit
def _locate(x, y, start, height, width, strict) -> tuple[tl.tensor, ...]:
    """A sample's four cells in reading order, which are on the map, and how far down and right of the first it is."""
    row, down, has_upper, has_lower = _axis(y, height, strict)
    column, right, has_left, has_right = _axis(x, width, strict)
    first = start + row * width + column
    on_map = has_upper & has_left, has_upper & has_right, has_lower & has_left, has_lower & has_right
    return (first, first + 1, first + width, first + width + 1), on_map, down, right


@triton.jit
def _axis(location, size, strict) -> tuple[tl.tensor, ...]:
    """The cell before a location, the fraction of the way to the next, and whether each of the two exists.

    The position is `location * size - 0.5`. Rounded to float32 it could cross a cell's centre, where the slope jumps,
    so the product's rounding error is added back once the whole cells are taken out.
    """
    location, side = tl.where(tl.abs(location) < -OFF_MAP, location, OFF_MAP), size.to(location.dtype)
    product = location * side
    if location.dtype == tl.float64:
        whole, rest = 0, product - 0.5
    else:
        whole = tl.maximum(tl.floor(product), -1)
        rest = tl.where(product < 0, product + 0.5, product - whole - 0.5) + product_error(location, side, product)
        whole = whole.to(tl.int32)
    carry = tl.floor(rest)
    cell, least = whole + carry.to(tl.int32), tl.where(rest == carry, strict - 1, -1)
    return cell, rest - carry, (cell >= 0) & (cell < size), (cell >= least) & (cell < size - 1)


@triton.jit
def _shares(down, right) -> tuple[tl.tensor, ...]:
    return (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right


@triton.jit
def read_rows(head, rows, row, used, channel, present) -> tl.tensor:
    """Channels of a block of one head's rows. `head` is from `head_of`."""
    starts = head + row.to(tl.int64) * rows.row_stride
    source = starts[:, :, None] + (channel.to(tl.int64) * rows.channel_stride)[None, None, :]
    return tl.load(source, used[:, :, None] & present[None, None, :], other=0)


@triton.jit
def _upstream(grad_rows, grad, live, channel, present) -> tl.tensor:
    """[queries, 1, channels], from a pointer for each query."""
    source = grad_rows[:, None, None] + (channel.to(tl.int64) * grad.channel_stride)[None, None, :]
    return tl.load(source, live[:, None, None] & present[None, None, :], other=0)


@triton.jit
def _slopes(
    grad_rows, grad, live, maps, value, cell, on_map, down, right, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The upstream gradient's product with a sample's value, and with that value's slopes along x and y.

    Cells are subtracted before channels are summed. The other way round, a nearly flat map would leave only rounding.
    """
    DTYPE: tl.constexpr = down.dtype
    plain, along_x, along_y = tl.zeros_like(down), tl.zeros_like(down), tl.zeros_like(down)
    plain_lost, x_lost, y_lost = plain, plain, plain
    down, right = down[:, :, None], right[:, :, None]
    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        upstream = _upstream(grad_rows, grad, live, channel, present).to(DTYPE)
        upper_left = read_rows(maps, value, cell[0], on_map[0], channel, present).to(DTYPE)
        upper_step = read_rows(maps, value, cell[1], on_map[1], channel, present).to(DTYPE) - upper_left
        lower_left = read_rows(maps, value, cell[2], on_map[2], channel, present).to(DTYPE)
        lower_step = read_rows(maps, value, cell[3], on_map[3], channel, present).to(DTYPE) - lower_left
        twist = lower_step - upper_step
        y_step = tl.fma(right, twist, lower_left - upper_left)
        read = tl.fma(down, y_step, tl.fma(right, upper_step, upper_left))
        plain, plain_lost = add_compensated(plain, plain_lost, tl.sum(read * upstream, 2))
        along_x, x_lost = add_compensated(along_x, x_lost, tl.sum(tl.fma(down, twist, upper_step) * upstream, 2))
        along_y, y_lost = add_compensated(along_y, y_lost, tl.sum(y_step * upstream, 2))
    touches = on_map[0] | on_map[1] | on_map[2] | on_map[3]
    return tl.where(touches, plain, 0), tl.where(touches, along_x, 0), tl.where(touches, along_y, 0)
