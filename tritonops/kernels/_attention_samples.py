"""The kernels of deformable attention. A sample is one point of one query, head and level.

A program takes consecutive queries of one head. In an encoder they are neighbours on the map, so they share the cells
that they read. Blocks are [queries, points, channels], and a cell's channels are one coalesced access.

The head size is a `constexpr`, unlike other sizes: a model fixes it, and knowing it removes a loop and its masks.
"""

import triton
import triton.language as tl

from tritonops.kernels._lists import list_and_start
from tritonops.kernels._math import all_finite
from tritonops.ops import attention

MAX_SIDE = tl.constexpr(attention.MAX_SIDE)
OFF_MAP = tl.constexpr(-2.0)  # a location this far out touches no cell of any map

_COUNTS = ["cells", "queries", "heads", "levels", "points"]


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["shapes", "starts"])
def attend_kernel(
    out, value, value_strides, shapes, starts, level_strides, locations, location_strides, weights, weight_strides,
    cells, queries, heads, levels, points,
    HEAD_SIZE: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of `out`. The points keep their own sums through all levels, and are added up once."""
    image, head, query = _own_queries(queries, heads, QUERIES)
    value += image * value_strides[0] + head * value_strides[2]
    locations += image * location_strides[0] + head * location_strides[2] + query * location_strides[1]
    weights += image * weight_strides[0] + head * weight_strides[2] + query * weight_strides[1]
    out += ((image * queries + query) * heads + head) * HEAD_SIZE

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        total = tl.zeros((QUERIES, POINTS, CHANNELS), DTYPE)
        level = tl.full((), 0, tl.int64)
        while level < levels:
            start, height, width, fits = _load_level(shapes, starts, level_strides, level, cells)
            first_point = 0
            while first_point < points:
                point = first_point + tl.arange(0, POINTS)
                live = (query < queries)[:, None] & (point < points)[None, :]
                x, y, weight = _load_samples(
                    locations, location_strides, weights, weight_strides, level, point, live, DTYPE
                )
                weight = tl.where(all_finite((x, y)) & fits, weight, float("nan"))
                cell, on_map, down, right = _locate(x, y, start, height, width)
                shares = _shares(down, right)
                for corner in tl.static_range(4):
                    found = _read(value, value_strides, cell[corner], on_map[corner], channel, present).to(DTYPE)
                    total = tl.fma((shares[corner] * weight)[:, :, None], found, total)
                first_point += POINTS
            level += 1
        tl.store(out[:, None] + channel[None, :], tl.sum(total, 1), (query < queries)[:, None] & present[None, :])


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["shapes", "starts"])
def attend_backward_kernel(
    value_grad, location_grad, weight_grad, keys, factors, grad, grad_strides,
    value, value_strides, shapes, starts, level_strides, locations, location_strides, weights, weight_strides,
    cells, queries, heads, levels, points,
    HEAD_SIZE: tl.constexpr, DTYPE: tl.constexpr, QUERIES: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of locations and weights, and adds atomically to `value_grad`. Any may be None.

    For `attend_gather_kernel` it can instead note each sample's upper and lower pair of cells: their `factors`, and as
    a key the right one's place in [images, heads, cells + 1]. A pair that is off the map gets -1.
    """
    image, head, query = _own_queries(queries, heads, QUERIES)
    value += image * value_strides[0] + head * value_strides[2]
    locations += image * location_strides[0] + head * location_strides[2] + query * location_strides[1]
    weights += image * weight_strides[0] + head * weight_strides[2] + query * weight_strides[1]
    grad += image * grad_strides[0] + head * grad_strides[2] + query * grad_strides[1]

    level = tl.full((), 0, tl.int64)
    while level < levels:
        start, height, width, fits = _load_level(shapes, starts, level_strides, level, cells)
        first_point = 0
        while first_point < points:
            point = first_point + tl.arange(0, POINTS)
            live = (query < queries)[:, None] & (point < points)[None, :]
            x, y, weight = _load_samples(
                locations, location_strides, weights, weight_strides, level, point, live, DTYPE
            )
            cell, on_map, down, right = _locate(x, y, start, height, width)
            shares = _shares(down, right)
            sample = ((((image * queries + query) * heads + head) * levels + level) * points)[:, None] + point[None, :]

            if location_grad is not None or weight_grad is not None:
                weight_slope, x_slope, y_slope = _slopes(
                    grad, grad_strides, query < queries, value, value_strides, cell, on_map, down, right,
                    HEAD_SIZE, CHANNELS,
                )  # fmt: skip
                if weight_grad is not None:
                    tl.store(weight_grad + sample, weight_slope, live)
                if location_grad is not None:
                    valid = all_finite((x, y)) & fits
                    tl.store(location_grad + 2 * sample, tl.where(valid, x_slope * (weight * width), 0), live)
                    tl.store(location_grad + 2 * sample + 1, tl.where(valid, y_slope * (weight * height), 0), live)
            if value_grad is not None:
                maps = value_grad + (image * cells * heads + head) * HEAD_SIZE
                for first_channel in range(0, HEAD_SIZE, CHANNELS):
                    channel = first_channel + tl.arange(0, CHANNELS)
                    present = channel < HEAD_SIZE
                    upstream = _upstream(grad, grad_strides, query < queries, channel, present).to(DTYPE)
                    for corner in tl.static_range(4):
                        factor = tl.where(on_map[corner], shares[corner] * weight, 0)[:, :, None]
                        target = (maps + cell[corner].to(tl.int64) * heads * HEAD_SIZE)[:, :, None] + channel
                        tl.atomic_add(target, factor * upstream, (factor != 0) & present, sem="relaxed")
            if keys is not None:
                for corner in tl.static_range(4):
                    tl.store(factors + 4 * sample + corner, tl.where(on_map[corner], shares[corner] * weight, 0), live)
                for pair in tl.static_range(2):
                    key = (image * heads + head) * (cells + 1) + cell[2 * pair + 1]
                    tl.store(keys + 2 * sample + pair, tl.where(on_map[2 * pair] | on_map[2 * pair + 1], key, -1), live)
            first_point += POINTS
        level += 1


@triton.jit(do_not_specialize=["cells", "queries", "heads", "pairs"])
def attend_gather_kernel(
    value_grad, order, bounds, factors, grad, grad_strides, cells, queries, heads, pairs,
    HEAD_SIZE: tl.constexpr, CELLS: tl.constexpr, ENTRIES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a block of one head's cells, each summing in a fixed order the pairs of cells that it is part of.

    `order` lists the pairs by key, and those of key `k` begin at `bounds[k]`. Each query and head has `pairs` of them.
    """
    DTYPE: tl.constexpr = tl.float64  # a cell may sum many thousands of samples
    maps, first_cell = list_and_start(cells, CELLS)
    image, head = maps // heads, maps % heads
    cell = first_cell + tl.arange(0, CELLS)
    live = cell < cells
    # A cell is the right one of the pairs under its own key, and the left one of those under the next: one run.
    bounds += maps * (cells + 1) + cell
    begin, middle = tl.load(bounds, live, other=0), tl.load(bounds + 1, live, other=0)
    end = tl.load(bounds + 2, live, other=0)
    longest = tl.max(end - begin)
    grad += image * grad_strides[0] + head * grad_strides[2]
    value_grad += ((image * cells + cell) * heads + head) * HEAD_SIZE

    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        total = tl.zeros((CELLS, ENTRIES, CHANNELS), DTYPE)
        step = tl.zeros_like(longest)
        while step < longest:
            entry = begin[:, None] + step + tl.arange(0, ENTRIES)[None, :]
            pending = entry < end[:, None]
            pair = tl.load(order + entry, pending, other=0)
            factor = tl.load(factors + 2 * pair + tl.where(entry < middle[:, None], 1, 0), pending, other=0)
            query = pair.to(begin.dtype) // (heads * pairs) - (image * queries).to(begin.dtype)
            upstream = _read(grad, grad_strides, query, factor != 0, channel, present).to(DTYPE)
            total = tl.fma(factor.to(DTYPE)[:, :, None], upstream, total)
            step += ENTRIES
        sums = tl.sum(total, 1).to(factors.dtype.element_ty)
        tl.store(value_grad[:, None] + channel[None, :], sums, live[:, None] & present[None, :])


@triton.jit
def _own_queries(queries, heads, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's image, head and queries, in 64 bits. The heads of a block of queries run side by side."""
    block, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    blocks = tl.cdiv(queries, QUERIES)
    query = block % blocks * QUERIES + tl.arange(0, QUERIES)
    return (block // blocks).to(tl.int64), head.to(tl.int64), query.to(tl.int64)


@triton.jit
def _load_level(shapes, starts, strides, level, cells) -> tuple[tl.tensor, ...]:
    """A level's first cell, height and width, and whether it lies within the cells. If not, it is made empty."""
    height = tl.load(shapes + level * strides[0]).to(tl.int64)
    width = tl.load(shapes + level * strides[0] + strides[1]).to(tl.int64)
    start = tl.load(starts + level * strides[2]).to(tl.int64)
    fits = ((height | width | start) >= 0) & (height <= MAX_SIDE) & (width <= MAX_SIDE)
    height, width = height.to(tl.int32), width.to(tl.int32)
    fits &= start <= cells - height.to(tl.int64) * width
    return start.to(tl.int32), tl.where(fits, height, 0), tl.where(fits, width, 0), fits


@triton.jit
def _load_samples(
    locations, location_strides, weights, weight_strides, level, point, live, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The x, y and weight of each query's points. Those that aren't `live` are off the map and weigh nothing."""
    point = point.to(tl.int64)
    locations = locations[:, None] + (level * location_strides[3] + point * location_strides[4])[None, :]
    weights = weights[:, None] + (level * weight_strides[3] + point * weight_strides[4])[None, :]
    x, y = tl.load(locations, live, other=OFF_MAP), tl.load(locations + location_strides[5], live, other=OFF_MAP)
    return x.to(DTYPE), y.to(DTYPE), tl.load(weights, live, other=0).to(DTYPE)


@triton.jit
def _locate(x, y, start, height, width) -> tuple[tl.tensor, ...]:
    """A sample's four cells in reading order, which are on the map, and how far down and right of the first it is."""
    row, down, has_upper, has_lower = _axis(y, height)
    column, right, has_left, has_right = _axis(x, width)
    first = start + row * width + column
    on_map = has_upper & has_left, has_upper & has_right, has_lower & has_left, has_lower & has_right
    return (first, first + 1, first + width, first + width + 1), on_map, down, right


@triton.jit
def _axis(location, size) -> tuple[tl.tensor, ...]:
    """The cell before a location, the fraction of the way to the next, and whether each of the two exists.

    The position is exact in float64. Rounded to float32 it could cross a cell's centre, where the slope jumps.
    """
    location = tl.where(tl.abs(location) < -OFF_MAP, location, OFF_MAP)
    position = location.to(tl.float64) * size.to(tl.float64) - 0.5
    whole = tl.floor(position)
    cell = whole.to(tl.int32)
    return cell, (position - whole).to(location.dtype), (cell >= 0) & (cell < size), (cell >= -1) & (cell < size - 1)


@triton.jit
def _shares(down, right) -> tuple[tl.tensor, ...]:
    return (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right


@triton.jit
def _read(rows, strides, row, used, channel, present) -> tl.tensor:
    """Channels of a block of one head's rows, in a tensor of [images, rows, heads, channels]."""
    source = (rows + row.to(tl.int64) * strides[1])[:, :, None] + (channel.to(tl.int64) * strides[3])[None, None, :]
    return tl.load(source, used[:, :, None] & present[None, None, :], other=0)


@triton.jit
def _upstream(grad, strides, live, channel, present) -> tl.tensor:
    """[queries, 1, channels], from a pointer for each query."""
    source = grad[:, None, None] + (channel.to(tl.int64) * strides[3])[None, None, :]
    return tl.load(source, live[:, None, None] & present[None, None, :], other=0)


@triton.jit
def _slopes(
    grad, grad_strides, live, value, value_strides, cell, on_map, down, right,
    HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The upstream gradient's product with a sample's value, and with that value's slopes along x and y.

    Cells are subtracted before channels are summed. The other way round, a nearly flat map would leave only rounding.
    """
    DTYPE: tl.constexpr = down.dtype
    plain, along_x, along_y = tl.zeros_like(down), tl.zeros_like(down), tl.zeros_like(down)
    down, right = down[:, :, None], right[:, :, None]
    for first_channel in range(0, HEAD_SIZE, CHANNELS):
        channel = first_channel + tl.arange(0, CHANNELS)
        present = channel < HEAD_SIZE
        upstream = _upstream(grad, grad_strides, live, channel, present).to(DTYPE)
        upper_left = _read(value, value_strides, cell[0], on_map[0], channel, present).to(DTYPE)
        upper_step = _read(value, value_strides, cell[1], on_map[1], channel, present).to(DTYPE) - upper_left
        lower_left = _read(value, value_strides, cell[2], on_map[2], channel, present).to(DTYPE)
        lower_step = _read(value, value_strides, cell[3], on_map[3], channel, present).to(DTYPE) - lower_left
        twist = lower_step - upper_step
        y_step = tl.fma(right, twist, lower_left - upper_left)
        plain += tl.sum(tl.fma(down, y_step, tl.fma(right, upper_step, upper_left)) * upstream, 2)
        along_x += tl.sum(tl.fma(down, twist, upper_step) * upstream, 2)
        along_y += tl.sum(y_step * upstream, 2)
    touches = on_map[0] | on_map[1] | on_map[2] | on_map[3]
    return tl.where(touches, plain, 0), tl.where(touches, along_x, 0), tl.where(touches, along_y, 0)
