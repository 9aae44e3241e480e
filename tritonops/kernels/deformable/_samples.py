"""Where the samples of attention and of `deform_sample` fall, and what they weigh.

A sample is one point of one query, head and level. `deform_sample` has one level, a query at each output position and a
head for each group. The operators differ only in their FORM, which is how a sample's two numbers become a position.

A program takes consecutive queries of one head. In an encoder they are neighbours on the map, so they share the cells
that they read. Blocks are [queries, points]. Launch without fusion: a sample's cells are a decision.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops._core.dtypes import EXACT_CELLS
from tritonops.kernels.common.arithmetic import INFINITY, all_finite
from tritonops.kernels.common.exact import add_compensated, multiple, pair_of_argument, plus, product_error
from tritonops.kernels.roi._layout import TRITON_3_6

# The two numbers are a location, or an offset from a tap, a centre or a box. The last two are a reference's length.
LOCATIONS, TAPS, CENTRES, BOXES = map(tl.constexpr, (0, 1, 2, 4))
MAX_SIDE = tl.constexpr(EXACT_CELLS)
FAR, OFF_MAP = tl.constexpr(2.0 * EXACT_CELLS), tl.constexpr(-2.0)  # positions that touch no cell of any map
LOGITS = tl.constexpr(16)  # of each query, read at once


class Rows(NamedTuple):
    """[images, cells or queries, heads, channels]. A contiguous tensor comes bare, which is quicker to launch."""

    data: Any
    image_stride: Any
    row_stride: Any
    head_stride: Any
    channel_stride: Any


class Strided(NamedTuple):
    """[images, queries, heads, levels, points], and then (x, y) if it has them. Likewise."""

    data: Any
    image_stride: Any
    query_stride: Any
    head_stride: Any
    level_stride: Any
    point_stride: Any
    axis_stride: Any = 0


class References(NamedTuple):
    """[images, queries, levels, 2 or 4]. Likewise."""

    data: Any
    image_stride: Any
    query_stride: Any
    level_stride: Any
    axis_stride: Any


class Levels(NamedTuple):
    """The geometry of attention. Both tensors are contiguous."""

    cells: Any
    queries: Any
    heads: Any
    levels: Any
    points: Any
    strict: Any  # 1 if a sample counts only where it is finite and past -1, as in MMCV
    shapes: Any
    starts: Any


class Window(NamedTuple):
    """The geometry of TAPS, which are numbered down the kernel's columns. It begins as `Levels` does."""

    cells: Any
    queries: Any
    heads: Any
    levels: Any
    points: Any
    strict: Any
    height: Any
    width: Any
    columns: Any  # of the output
    kernel_height: Any
    left_out: Any  # the tap that has no sample, if there is such a tap
    y_step: Any
    x_step: Any
    y_gap: Any
    x_gap: Any
    y_reach: Any  # from the first tap to the centre
    x_reach: Any
    y_padding: Any
    x_padding: Any


@triton.jit
def own_rows(program, length, heads, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A program's image and head, in 64 bits, and its queries or cells. The heads of a block run side by side."""
    block, head = program // heads, program % heads
    blocks = tl.cdiv(length, BLOCK)
    return (block // blocks).to(tl.int64), head.to(tl.int64), block % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def as_rows(rows, length, heads, HEAD_SIZE: tl.constexpr) -> Rows:
    if isinstance(rows, tl.tensor):
        width = heads.to(tl.int64) * HEAD_SIZE
        return Rows(rows, length * width, width, HEAD_SIZE, 1)
    else:
        return rows


@triton.jit
def head_of(rows, image, head) -> tl.tensor:
    return rows.data + (image * rows.image_stride + head * rows.head_stride)


@triton.jit
def row_offset(rows, row, used, WIDE: tl.constexpr) -> tl.tensor:
    """From `head_of` to a row, or negative if it isn't `used`. A row's threads then share just one number."""
    row = tl.where(used, row, 0)  # a choice among the products would hide from Triton 3.9 that they are aligned
    return row * rows.row_stride.to(tl.int64 if WIDE else tl.int32) + tl.where(used, 0, -1) * 16


@triton.jit
def read_rows(head, rows, offset, channel, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """Channels of the rows at a block of `row_offset`s, as a last axis."""
    offset = tl.expand_dims(offset, -1)
    channel = channel[None, :] if len(offset.shape) == 2 else channel[None, None, :]
    source = head + channel.to(tl.int64) * rows.channel_stride + offset
    return tl.load(source, (offset >= 0) & (channel < HEAD_SIZE), other=0)


@triton.jit
def load_level(geometry, level, FORM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A level's first cell, height and width, and whether it lies within the cells. If not, it is made empty."""
    if FORM == TAPS:
        return tl.full((), 0, tl.int32), geometry.height, geometry.width, tl.full((), 1, tl.int1)
    else:
        shape = geometry.shapes + 2 * level
        height, width = tl.load(shape).to(tl.int64), tl.load(shape + 1).to(tl.int64)
        start = tl.load(geometry.starts + level).to(tl.int64)
        fits = (height | width | start).to(tl.uint64) < 2**31
        start, height, width = start.to(tl.int32), height.to(tl.int32), width.to(tl.int32)
        fits &= (tl.maximum(height, width) <= MAX_SIDE) & (height.to(tl.int64) * width <= geometry.cells - start)
        return start, tl.where(fits, height, 0), tl.where(fits, width, 0), fits


@triton.jit
def list_index(owner, geometry) -> tl.tensor:
    """Of each of the `owner`'s (image, head, queries) in a contiguous [images, queries, heads]."""
    image, head, query = owner
    return (image * geometry.queries + query) * geometry.heads + head


@triton.jit
def flat_index(owner, level, point, geometry) -> tl.tensor:
    first = list_index(owner, geometry) * (geometry.levels * geometry.points)
    return first[:, None] + (level * geometry.points + point)[None, :]


@triton.jit
def _addresses(samples, owner, level, point) -> tl.tensor:
    image, head, query = owner
    lists = image * samples.image_stride + head * samples.head_stride + query.to(tl.int64) * samples.query_stride
    within = level.to(tl.int64) * samples.level_stride + point.to(tl.int64) * samples.point_stride
    return samples.data + lists[:, None] + within[None, :]


@triton.jit
def softmax_parts(logits, owner, geometry, SOFTMAX: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each query's largest logit, and 1 over the sum of the exponentials of the logits less that."""
    peak = tl.full(owner[2].shape, -INFINITY, DTYPE)
    total = tl.zeros_like(peak)
    lost, first = total, tl.full((), 0, tl.int32)
    while first < geometry.levels * geometry.points:
        logit = load_logits(logits, owner, first, geometry, SOFTMAX)[0].to(DTYPE)
        higher = tl.maximum(peak, tl.max(logit, 1))
        base = tl.where(higher == -INFINITY, 0, higher)
        shrink = tl.exp(peak - base)
        total, lost = add_compensated(total * shrink, lost * shrink, tl.sum(tl.exp(logit - base[:, None]), 1))
        peak = higher
        first += LOGITS
    return peak, 1 / total


@triton.jit
def load_logits(logits, owner, first, geometry, SOFTMAX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A block of each query's, counted through all levels; their flat indices; and which exist.

    SOFTMAX is 0 without one, and otherwise divides the number of a query's logits. That lets a thread load several.
    """
    count = geometry.levels * geometry.points // SOFTMAX * SOFTMAX
    sample = first // LOGITS * LOGITS + tl.arange(0, LOGITS)
    index = (list_index(owner, geometry) * count)[:, None] + sample[None, :]
    live = (owner[2] < geometry.queries)[:, None] & (sample < count)[None, :]
    if isinstance(logits, tl.tensor):
        source = logits + index
    else:
        source = _addresses(logits, owner, sample // geometry.points, sample % geometry.points)
    return tl.load(source, live, -INFINITY), index, live


@triton.jit
def load_weights(weights, softmax, owner, level, point, live, geometry, DTYPE: tl.constexpr) -> tl.tensor:
    """With `softmax_parts`, the `weights` are logits."""
    if isinstance(weights, tl.tensor):
        weight = tl.load(weights + flat_index(owner, level, point, geometry), live, 0).to(DTYPE)
    else:
        weight = tl.load(_addresses(weights, owner, level, point), live, 0).to(DTYPE)
    if len(softmax) > 0:
        weight = tl.where(live, tl.exp(weight - softmax[0][:, None]) * softmax[1][:, None], 0)
    return weight


@triton.jit
def load_places(places, owner, level, point, live, geometry, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    if isinstance(places, tl.tensor):
        source, step = places + 2 * flat_index(owner, level, point, geometry), 1
    else:
        source, step = _addresses(places, owner, level, point), places.axis_stride
    if TRITON_3_6:  # it would have several threads locate each sample of a block of pairs
        return tl.load(source, live, 0).to(DTYPE), tl.load(source + step, live, 0).to(DTYPE)
    else:
        return tl.split(tl.load(source[:, :, None] + tl.arange(0, 2) * step, live[:, :, None], 0).to(DTYPE))


@triton.jit
def locate(
    x, y, geometry, references, scale, owner, level, point, live, height, width, FORM: tl.constexpr
) -> tuple[Any, ...]:
    """The `_axis` down and across, whether the sample is finite, and how many cells a unit of `x` and of `y` is."""
    image, _head, query = owner
    x_side, y_side = width.to(x.dtype), height.to(x.dtype)
    finite = all_finite((x, y))
    if FORM == LOCATIONS:
        x_unit, y_unit = x_side, y_side
        across, down = _product(x, x_side), _product(y, y_side)
    elif FORM == TAPS:
        unit = pair_of_argument(scale, x.dtype)
        x_unit, y_unit = unit[0], unit[0]
        tap = tl.where(point < geometry.left_out, point, point + 1)
        x_centre = query % geometry.columns * geometry.x_step + (geometry.x_reach - geometry.x_padding)
        y_centre = query // geometry.columns * geometry.y_step + (geometry.y_reach - geometry.y_padding)
        x_tap = _tap(x_centre, tap // geometry.kernel_height * geometry.x_gap - geometry.x_reach, unit)
        y_tap = _tap(y_centre, tap % geometry.kernel_height * geometry.y_gap - geometry.y_reach, unit)
        across, down = _moved(x_tap, multiple(unit, x)), _moved(y_tap, multiple(unit, y))
    else:
        if isinstance(references, tl.tensor):
            source, step = references + ((image * geometry.queries + query) * geometry.levels + level) * FORM, 1
        else:
            source = references.data + (image * references.image_stride + level.to(tl.int64) * references.level_stride)
            source, step = source + query.to(tl.int64) * references.query_stride, references.axis_stride.to(tl.int64)
        real = query < geometry.queries
        x_from = tl.load(source, real, 0).to(x.dtype)[:, None]
        y_from = tl.load(source + step, real, 0).to(x.dtype)[:, None]
        finite &= all_finite((x_from, y_from))
        if FORM == CENTRES:
            x_unit, y_unit = tl.full((), 1, x.dtype), tl.full((), 1, x.dtype)
            x_shift, y_shift = (x, -0.0), (y, -0.0)
        else:
            x_extent = tl.load(source + 2 * step, real, 0).to(x.dtype)[:, None]
            y_extent = tl.load(source + 3 * step, real, 0).to(x.dtype)[:, None]
            finite &= all_finite((x_extent, y_extent))
            unit = pair_of_argument(scale, x.dtype)
            x_units, y_units = multiple(multiple(unit, x_side), x_extent), multiple(multiple(unit, y_side), y_extent)
            x_unit, y_unit = x_units[0], y_units[0]
            x_shift, y_shift = multiple(x_units, x), multiple(y_units, y)
        across, down = _moved(_product(x_from, x_side), x_shift), _moved(_product(y_from, y_side), y_shift)
    return (
        _axis(down, height, geometry.strict, live),
        _axis(across, width, geometry.strict, live),
        finite,
        x_unit,
        y_unit,
    )


@triton.jit
def _product(location, side) -> tuple[tl.tensor, ...]:
    """A position is a pair from `exact`, in cells from the map's edge. In float64 only `_moved` gives it two parts."""
    product = location * side
    return product, tl.zeros_like(product) if product.dtype == tl.float64 else product_error(location, side, product)


@triton.jit
def _tap(centre, distance, unit) -> tuple[tl.tensor, ...]:
    DTYPE: tl.constexpr = unit[0].dtype
    return plus((centre.to(DTYPE)[:, None] + 0.5, -0.0), multiple(unit, distance.to(DTYPE)[None, :]))


@triton.jit
def _moved(position, shift) -> tuple[tl.tensor, ...]:
    if position[0].dtype == tl.float64:
        return tl.broadcast(position[0], shift[0])
    else:
        return plus(position, shift)


@triton.jit
def _axis(position, size, strict, live) -> tuple[tl.tensor, ...]:
    """The cell before a position, the fraction of the way to the next, and whether each of the two exists.

    Rounded, a position could cross a cell's centre, where the slope jumps. So its second part is added only once the
    whole cells are taken out.
    """
    first, second = position
    whole = tl.maximum(tl.floor(first), -1)
    rest = tl.where(first < 0, first + 0.5, first - whole - 0.5) + second
    near = live & (tl.abs(first) < FAR) & (tl.abs(rest) < FAR)
    whole, rest = tl.where(near, whole, OFF_MAP), tl.where(near, rest, 0)
    carry = tl.floor(rest)
    cell, least = whole.to(tl.int32) + carry.to(tl.int32), tl.where(rest == carry, strict - 1, -1)
    return cell, rest - carry, (cell >= 0) & (cell < size), (cell >= least) & (cell < size - 1)


@triton.jit
def corner_offsets(value, rows, columns, start, width, WIDE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The `row_offset`s of a sample's four cells, in reading order."""
    first = start + rows[0] * width + columns[0]
    return (
        row_offset(value, first, rows[2] & columns[2], WIDE),
        row_offset(value, first + 1, rows[2] & columns[3], WIDE),
        row_offset(value, first + width, rows[3] & columns[2], WIDE),
        row_offset(value, first + width + 1, rows[3] & columns[3], WIDE),
    )


@triton.jit
def bin_of(rows, columns, start, width) -> tuple[tl.tensor, ...]:
    """The first of a sample's cells that is on the map, and whether any is."""
    cell = start + tl.maximum(rows[0], 0) * width + tl.maximum(columns[0], 0)
    return cell, (rows[2] | rows[3]) & (columns[2] | columns[3])
