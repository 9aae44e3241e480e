"""RoIAlign of rotated boxes. Backward owns tiles of the map and gathers from the bins that reach them.

In a RoI's own frame, with u along its width and v along its height, the samples are those of an upright RoI, so each
direction is an `axis` of `_roi_align_samples`. Only the last step, from (u, v) to the map, mixes the two.

Those rounded positions decide whether a sample counts. Its weights come from a `lattice`, which has for x and then for
y the first sample's coordinate, its step along u and its step along v. Each is a head and a tail. The heads are so
short that their multiples add up exactly.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import all_finite, cdiv, rounded, sin_cos, triton_dtype
from tritonops.kernels.common.bits import lowest_bit, pack
from tritonops.kernels.common.exact import (
    add_compensated,
    at_least,
    cell_and_fraction,
    minus,
    over,
    pair_of,
    pair_of_argument,
    plus,
    times,
)
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._layout import add_neighbours, in_vectors, last_axis_first, vector_of
from tritonops.kernels.roi._roi_align_samples import axis_from, sample_position, samples_between
from tritonops.kernels.roi._rois import load_roi, scaling_error
from tritonops.kernels.roi._tile_plan import (
    BLOCK_TERMS,
    NO_HIT,
    WORDS,
    between_rounds,
    cells_between,
    join_parts,
    locate_tile,
    own_hits,
    plan_rounds,
    set_aside,
    store_tile,
    take_first_hit,
    take_job,
    tiles_of_group,
    write_plan,
)

TILE_HEIGHT, TILE_WIDTH = 4, 8  # a cell for each thread of a warp
TURNED_ROIS = 128  # get their sine and cosine from one program
HEIGHT, WIDTH = tl.constexpr(TILE_HEIGHT), tl.constexpr(TILE_WIDTH)
CANDIDATES = tl.constexpr(32)
FAR = tl.constexpr(1e30)
LATTICE_REACH = tl.constexpr(2.0**23)  # RoIs that reach further keep their rounded positions
BLOCK = tl.constexpr(16)  # samples along each side are summed plainly
TABLE_ITEMS = 14  # of each RoI: its sine, cosine and lattice
ITEMS = tl.constexpr(TABLE_ITEMS)


class Pooling(NamedTuple):
    images: Any
    height: Any
    width: Any
    rows: Any  # of bins
    columns: Any
    sampling_ratio: Any
    aligned: Any
    clockwise: Any


class _Frame(NamedTuple):
    x: Any  # the centre
    y: Any
    sin: Any
    cos: Any
    u: Any  # the two axes
    v: Any
    share: Any  # of one sample in its bin's mean
    slack: Any  # more than rounding moves a sample
    near: Any  # whether the lattice holds


@triton.jit
def _load_angle(rois, roi, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(rois.data + roi * rois.row_stride + 5 * rois.column_stride.to(tl.int64)).to(DTYPE)


@triton.jit
def _load_turn(rois, roi, pooling, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sine and cosine of a RoI's angle, and then their errors."""
    angle = _load_angle(rois, roi, DTYPE)
    sin, cos = sin_cos(tl.where(all_finite((angle,)), tl.where(pooling.clockwise != 0, -angle, angle), 0))
    sines, cosines = pair_of(sin, DTYPE), pair_of(cos, DTYPE)
    return sines[0], cosines[0], sines[1], cosines[1]


@triton.jit
def _load_frame(rois, roi, turn, pooling, factor) -> tuple:
    """A RoI's image and frame, and `load_roi`'s `valid` and `fill`. One that isn't valid has no samples."""
    DTYPE: tl.constexpr = factor.dtype
    images, height, width, rows, columns, sampling_ratio, aligned, _clockwise = pooling
    image, x, y, w, h, valid, fill = load_roi(rois, roi, images, factor, DTYPE)
    finite = all_finite((_load_angle(rois, roi, DTYPE),))
    fill = tl.where(valid & ~finite, float("nan"), fill)
    valid &= finite
    shift = tl.where(aligned != 0, 0.5, 0.0).to(DTYPE)
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1)), tl.where(aligned != 0, h, tl.maximum(h, 1))
    u, v = axis_from(-0.5 * w, w, columns, width, sampling_ratio), axis_from(-0.5 * h, h, rows, height, sampling_ratio)
    share = 1 / tl.maximum(u[2], 1) / tl.maximum(v[2], 1)
    # Slack adds adaptive samples to visit, so it is capped. Past the cap, such a sample's share is next to nothing.
    reach = tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h)
    slack = tl.minimum(2e-6 * reach, tl.where(sampling_ratio > 0, FAR, 2.0).to(DTYPE))
    return image, _Frame(x - shift, y - shift, turn[0], turn[1], u, v, share, slack, reach < LATTICE_REACH), valid, fill


@triton.jit
def _load_lattice(rois, roi, turn, frame, pooling, factor) -> tuple[tl.tensor, ...]:
    DTYPE: tl.constexpr = factor[0].dtype
    _image, x, y, w, h, valid, _fill = load_roi(rois, roi, pooling.images, factor[0], DTYPE)
    shift = tl.where(pooling.aligned != 0, -0.5, 0.0).to(DTYPE), 0.0
    least = tl.where(pooling.aligned != 0, float("-inf"), 1.0).to(DTYPE), 0.0
    centre_x = plus((x, scaling_error(rois, roi, 1, factor, valid)), shift)
    centre_y = plus((y, scaling_error(rois, roi, 2, factor, valid)), shift)
    width = at_least((w, scaling_error(rois, roi, 3, factor, valid)), least)
    height = at_least((h, scaling_error(rois, roi, 4, factor, valid)), least)
    du = over(over(width, pooling.columns.to(DTYPE)), tl.maximum(frame.u[2], 1))
    dv = over(over(height, pooling.rows.to(DTYPE)), tl.maximum(frame.v[2], 1))
    sin, cos = (turn[0], turn[2]), (turn[1], turn[3])
    u, v = minus(du, width), minus(dv, height)
    first_u, first_v = (0.5 * u[0], 0.5 * u[1]), (0.5 * v[0], 0.5 * v[1])
    coarse = 4 * (tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h) + 3)
    x0, x0_tail = _cut(plus(plus(centre_x, times(first_u, cos)), times(first_v, sin)), coarse, frame.near)
    y0, y0_tail = _cut(plus(minus(centre_y, times(first_u, sin)), times(first_v, cos)), coarse, frame.near)
    xu, xu_tail = _cut(times(du, cos), coarse, frame.near)
    xv, xv_tail = _cut(times(dv, sin), coarse, frame.near)
    yu, yu_tail = _cut(times(du, sin), coarse, frame.near)
    yv, yv_tail = _cut(times(dv, cos), coarse, frame.near)
    return x0, xu, xv, x0_tail, xu_tail, xv_tail, y0, -yu, yv, y0_tail, -yu_tail, yv_tail


@triton.jit
def _cut(pair, coarse, near) -> tuple[tl.tensor, tl.tensor]:
    """A head with no digit below the last of `coarse`, and the tail."""
    head = (pair[0] + coarse) - coarse
    return head, tl.where(near, (pair[0] - head) + pair[1], 0)


@triton.jit
def _stored_lattice(table) -> tuple[tl.tensor, ...]:
    return (
        tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3),
        tl.load(table + 4), tl.load(table + 5), tl.load(table + 6), tl.load(table + 7),
        tl.load(table + 8), tl.load(table + 9), tl.load(table + 10), tl.load(table + 11),
    )  # fmt: skip


@triton.jit
def _shadow(frame, left, top, across, down) -> tuple[tl.tensor, ...]:
    """Bounds on u, then on v, of the samples that can read a block of cells."""
    DTYPE: tl.constexpr = frame.x.dtype
    half_x, half_y = (across + 1).to(DTYPE) * 0.5, (down + 1).to(DTYPE) * 0.5
    dx = tl.minimum(tl.maximum((left - 1).to(DTYPE) + half_x - frame.x, -FAR), FAR)
    dy = tl.minimum(tl.maximum((top - 1).to(DTYPE) + half_y - frame.y, -FAR), FAR)
    slack = frame.slack + 2e-6 * (half_x + half_y)
    sin, cos = tl.abs(frame.sin), tl.abs(frame.cos)
    u, u_reach = dx * frame.cos - dy * frame.sin, half_x * cos + half_y * sin + slack
    v, v_reach = dx * frame.sin + dy * frame.cos, half_x * sin + half_y * cos + slack
    return u - u_reach, u + u_reach, v - v_reach, v + v_reach


@triton.jit
def _turned(frame, u, v) -> tuple[tl.tensor, tl.tensor]:
    return frame.x + u * frame.cos + v * frame.sin, frame.y - u * frame.sin + v * frame.cos


@triton.jit
def _place(frame, lattice, u, v, i, j) -> tuple[tl.tensor, ...]:
    """For sample (i, j) of the RoI, at (u, v): x, its tail, y, its tail, and whether it is within a cell of the map."""
    x, y = _turned(frame, u, v)
    counts = (x >= -1) & (x <= frame.u[3]) & (y >= -1) & (y <= frame.v[3])
    if x.dtype == tl.float32:
        x, y = tl.where(frame.near, _along(lattice, 0, i, j), x), tl.where(frame.near, _along(lattice, 6, i, j), y)
        return x, _along(lattice, 3, i, j), y, _along(lattice, 9, i, j), counts
    else:
        return x, tl.zeros_like(x), y, tl.zeros_like(y), counts


@triton.jit
def _along(lattice, FIRST: tl.constexpr, i, j) -> tl.tensor:
    return tl.fma(i, lattice[FIRST + 1], tl.fma(j, lattice[FIRST + 2], lattice[FIRST]))


@triton.jit
def _tent(position, tail, cell, size) -> tl.tensor:
    """A cell's weight along one axis, for a sample that is first moved onto the map."""
    distance = tl.minimum(tl.maximum((position - cell) + tail, -cell), size - 1 - cell)
    return tl.maximum(1 - tl.abs(distance), 0)


@kernel(aligned=["maps.data"])
def roi_align_rotated_kernel(
    out, maps, rois, count, channels, pooling, scale: tl.float64, DTYPE: tl.constexpr, VECTOR: tl.constexpr,
    PROGRAM_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr, LINES: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a patch of `RUN` x `LINES` bins of one RoI, in passes of [channels, lines, the taps of a line].

    On an NCHW map the lanes are the taps of neighbouring samples in a line. The patch is square there, and its lines
    follow the more level side of the RoI, so that at any angle a load touches few rows and so few cache lines.
    """
    CHANNELS_LAST: tl.constexpr = VECTOR > 0
    SAMPLES: tl.constexpr = 1 if CHANNELS_LAST else 2  # of a bin, at once
    _images, height, width, rows, columns, _sampling_ratio, _aligned, _clockwise = pooling
    # Channels vary slowest, so that the programs in flight share a few planes in the cache.
    across, down, program = tl.cdiv(columns, LINES), tl.cdiv(rows, RUN), tl.program_id(0)
    first_column, program = program % across * LINES, program // across
    first_row, program = program % down * RUN, program // down
    roi, first_channel = (program % count).to(tl.int64), program // count * PROGRAM_CHANNELS
    turn = _load_turn(rois, roi, pooling, DTYPE)
    factor = pair_of_argument(scale, DTYPE)
    image, frame, valid, fill = _load_frame(rois, roi, turn, pooling, factor[0])
    lattice = _load_lattice(rois, roi, turn, frame, pooling, factor)
    along_v = (tl.abs(frame.v[1] * frame.cos) < tl.abs(frame.u[1] * frame.sin)) | CHANNELS_LAST

    line, tap = tl.arange(0, LINES)[None, :, None], tl.arange(0, RUN * SAMPLES * 4)[None, None, :]
    place = tap // 4 if RUN * SAMPLES > 1 else tl.zeros((1, 1, 1), tl.int32)  # a thread's taps share one position
    # `a` is the axis along the lines and `b` the other.
    a_axis, b_axis = _either(along_v, frame.v, frame.u), _either(along_v, frame.u, frame.v)
    first_a, first_b = tl.where(along_v, first_row, first_column), tl.where(along_v, first_column, first_row)
    a_bins, b_bins = tl.where(along_v, rows, columns), tl.where(along_v, columns, rows)
    a_bin, b_bin, origin = first_a + place // SAMPLES, first_b + line, tl.zeros_like(width)
    u_low, u_high, v_low, v_high = _shadow(frame, origin, origin, width, height)
    a_low, a_high, b_low, b_high = _either(along_v, (v_low, v_high, u_low, u_high), (u_low, u_high, v_low, v_high))
    a_sample, a_count = samples_between(a_axis, a_bin, a_low, a_high)
    b_sample, b_count = samples_between(b_axis, b_bin, b_low, b_high)
    a_count, b_count = tl.where(a_bin < a_bins, a_count, 0), tl.where(b_bin < b_bins, b_count, 0)
    a_steps, b_steps = tl.max(a_count), tl.where(valid & (height > 0) & (width > 0), tl.max(b_count), 0)
    a_number, b_number = a_bin.to(DTYPE) * a_axis[2] + a_sample, b_bin.to(DTYPE) * b_axis[2] + b_sample
    a_number, b_number = tl.where(frame.near, a_number, 0), tl.where(frame.near, b_number, 0)

    channels, planes = in_vectors(channels, VECTOR), maps.data + image * in_vectors(maps.image_stride, VECTOR)
    y_stride, x_stride = in_vectors(maps.y_stride, VECTOR), in_vectors(maps.x_stride, VECTOR)
    out_bin = first_a + tl.arange(0, RUN)[None, None, :]
    out += (roi * channels * rows + tl.where(along_v, out_bin, b_bin)) * columns + tl.where(along_v, b_bin, out_bin)
    stop_channel = tl.minimum(first_channel + PROGRAM_CHANNELS, channels)
    while first_channel < stop_channel:
        channel = first_channel + tl.arange(0, CHANNELS)[:, None, None]
        if CHANNELS_LAST:
            plane = planes + channel
        else:
            plane = planes + tl.minimum(channel, channels - 1).to(tl.int64) * maps.channel_stride
        sums, lost = tl.zeros((CHANNELS, LINES, RUN), DTYPE), tl.zeros((CHANNELS, LINES, RUN), DTYPE)
        first_m, first_n = 0, 0
        while first_m < b_steps:
            total = tl.zeros((CHANNELS, LINES, RUN * SAMPLES * 4), DTYPE)
            m, stop_m, stop_n = first_m, tl.minimum(first_m + BLOCK, b_steps), tl.minimum(first_n + BLOCK, a_steps)
            while m < stop_m:
                b, j = sample_position(b_axis, b_bin, b_sample + m), b_number + m
                n = first_n
                while n < stop_n:
                    sample = n + place % SAMPLES
                    a, i = sample_position(a_axis, a_bin, a_sample + sample), a_number + sample
                    u, v, u_number, v_number = _either(along_v, (b, a, j, i), (a, b, i, j))
                    x, x_tail, y, y_tail, counts = _place(frame, lattice, u, v, u_number, v_number)
                    left, x_fraction = cell_and_fraction(tl.where(counts, x, 0), x_tail, frame.u[3])
                    top, y_fraction = cell_and_fraction(tl.where(counts, y, 0), y_tail, frame.v[3])
                    weight = tl.where(tap % 2 == 0, 1 - x_fraction, x_fraction)
                    weight *= tl.where(tap // 2 % 2 == 0, 1 - y_fraction, y_fraction)
                    wanted = counts & (m < b_count) & (sample < a_count) & (weight > 0)
                    cells = (top + tap // 2 % 2).to(tl.int64) * y_stride + (left + tap % 2).to(tl.int64) * x_stride
                    if CHANNELS_LAST:
                        values = tl.load(plane + cells, wanted & (channel < channels), other=0)
                    else:
                        values = tl.load(last_axis_first(plane, cells), wanted, other=0)
                    total = tl.fma(tl.broadcast_to(weight, total.shape), values.to(DTYPE), total)
                    n += SAMPLES
                m += 1
            block = add_neighbours(add_neighbours(total))
            if SAMPLES == 2:
                block = add_neighbours(block)
            sums, lost = add_compensated(sums, lost, block)
            first_m, first_n = tl.where(stop_n < a_steps, first_m, stop_m), tl.where(stop_n < a_steps, stop_n, 0)
        inside = (channel < channels) & ((b_bin < b_bins) & (out_bin < a_bins))
        offsets = channel.to(tl.int64) * (rows.to(tl.int64) * columns)
        tl.store(last_axis_first(out, offsets), sums * frame.share + fill, inside)
        first_channel += CHANNELS


@triton.jit
def _either(condition, this, that) -> tuple[tl.tensor, ...]:
    """Chooses between two tuples of four."""
    return (
        tl.where(condition, this[0], that[0]),
        tl.where(condition, this[1], that[1]),
        tl.where(condition, this[2], that[2]),
        tl.where(condition, this[3], that[3]),
    )


@triton.jit
def _meets(axis, bin_index, low, high) -> tl.tensor:
    edge = axis[0] + bin_index * axis[1]
    return (tl.minimum(edge, edge + axis[1]) <= high) & (tl.maximum(edge, edge + axis[1]) >= low)


@triton.jit
def _bins_near(frame, shadow, first, rows, columns, x, y) -> tl.tensor:
    """A bit for each bin, from `first` on, that no side of its own or of the tile centred on (x, y) keeps apart."""
    number = first + tl.arange(0, CANDIDATES)
    row, column = (number // columns).to(x.dtype), (number % columns).to(x.dtype)
    du, dv = frame.u[1], frame.v[1]
    bin_x, bin_y = _turned(frame, frame.u[0] + (column + 0.5) * du, frame.v[0] + (row + 0.5) * dv)
    reach_x = 0.501 * (tl.abs(du * frame.cos) + tl.abs(dv * frame.sin)) + (WIDTH * 0.5 + 0.6)
    reach_y = 0.501 * (tl.abs(du * frame.sin) + tl.abs(dv * frame.cos)) + (HEIGHT * 0.5 + 0.6)
    near = (number < rows * columns) & (tl.abs(bin_x - x) <= reach_x) & (tl.abs(bin_y - y) <= reach_y)
    return _word(near & _meets(frame.u, column, shadow[0], shadow[1]) & _meets(frame.v, row, shadow[2], shadow[3]))


@triton.jit
def _word(flags) -> tl.tensor:
    return tl.sum(pack(flags))


@triton.jit
def _cell_weights(frame, lattice, shadow, row, column, cell_x, cell_y) -> tl.tensor:
    """The weight of each of these cells in one bin's mean."""
    first_u, u_count = samples_between(frame.u, column, shadow[0], shadow[1])
    first_v, v_count = samples_between(frame.v, row, shadow[2], shadow[3])
    weights = tl.zeros_like(cell_x)
    i = tl.where(frame.near, column.to(cell_x.dtype) * frame.u[2] + first_u, 0)
    j = tl.where(frame.near, row.to(cell_x.dtype) * frame.v[2] + first_v, 0)
    m = 0
    while m < v_count:
        v = sample_position(frame.v, row, first_v + m)
        line = tl.zeros_like(cell_x)  # thousands of samples may share a cell, but only 64 of a line
        n = 0
        while n < u_count:
            u = sample_position(frame.u, column, first_u + n)
            x, x_tail, y, y_tail, counts = _place(frame, lattice, u, v, i + n, j + m)
            line += tl.where(counts, _tent(x, x_tail, cell_x, frame.u[3]) * _tent(y, y_tail, cell_y, frame.v[3]), 0)
            n += 1
        weights += line
        m += 1
    return weights * frame.share


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    first_roi, rois, pooling, factor = arguments
    turn = _load_turn(rois, first_roi + roi, pooling, factor.dtype)
    image, frame, valid, _fill = _load_frame(rois, first_roi + roi, turn, pooling, factor)
    half_u, half_v, sin, cos = tl.abs(frame.u[0]), tl.abs(frame.v[0]), tl.abs(frame.sin), tl.abs(frame.cos)
    slack = 1e-5 * (tl.abs(frame.x) + tl.abs(frame.y) + half_u + half_v + 1)  # the frame's is capped
    reach_x, reach_y = half_u * cos + half_v * sin + slack, half_u * sin + half_v * cos + slack
    top, bottom = cells_between(frame.y - reach_y, frame.y + reach_y, pooling.height)
    left, right = cells_between(frame.x - reach_x, frame.x + reach_x, pooling.width)
    return tl.where(valid, image, -1), top, bottom, left, right


@kernel()
def roi_align_rotated_plan_kernel(
    work, plan, rois, pooling, scale: tl.float64, DTYPE: tl.constexpr, ROIS: tl.constexpr, PART_LOAD: tl.constexpr
) -> None:
    """The programs past the plan's tabulate each RoI's sine and cosine, which take float64, and its lattice."""
    program, arguments = tl.program_id(0), (plan.first_roi, rois, pooling, rounded(scale, DTYPE))
    if program < plan.groups:
        corners = locate_tile(tiles_of_group(plan, program), pooling.height, pooling.width, HEIGHT, WIDTH)
        bins = pooling.rows.to(tl.float32) * pooling.columns
        write_plan(work, plan, program, corners, arguments, bins, _reach, HEIGHT, WIDTH, PART_LOAD, True)
    else:
        roi = (program - plan.groups).to(tl.int64) * ROIS + tl.arange(0, ROIS)
        real, factor = plan.first_roi + tl.minimum(roi, plan.rois - 1), pair_of_argument(scale, DTYPE)
        turn = _load_turn(rois, real, pooling, DTYPE)
        frame = _load_frame(rois, real, turn, pooling, factor[0])[1]
        lattice = _load_lattice(rois, real, turn, frame, pooling, factor)
        table = work.to(tl.pointer_type(DTYPE)) + roi * ITEMS
        tl.store(table, turn[0], roi < plan.rois)
        tl.store(table + 1, turn[1], roi < plan.rois)
        for item in tl.static_range(len(lattice)):
            tl.store(table + 2 + item, lattice[item], roi < plan.rois)


@kernel(threads=32, unit=["result.channel_stride", "result.x_stride"])
def roi_align_rotated_backward_kernel(
    work, plan, result, grad, rois, channels, pooling, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one tile's gradient over the bins that reach it, in their order."""
    job, rows, columns = take_job(work, plan), pooling.rows, pooling.columns
    if job.tile < 0:
        return
    image, top, left = locate_tile(job.tile, pooling.height, pooling.width, HEIGHT, WIDTH)
    channel = job.block.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    cell = tl.arange(0, HEIGHT * WIDTH)
    x, y = left + cell % WIDTH, top + cell // WIDTH
    factor, zero, tables = rounded(scale, DTYPE), tl.zeros_like(left), work.to(tl.pointer_type(DTYPE))
    middle_x, middle_y = left.to(DTYPE) + (WIDTH - 1) * 0.5, top.to(DTYPE) + (HEIGHT - 1) * 0.5
    planes = grad.data + tl.minimum(channel, channels - 1) * grad.channel_stride

    tile = result, image, channel, y[None, :, None], x[None, :, None], channel < channels, pooling.height, pooling.width
    total = tl.zeros((1, HEIGHT * WIDTH, CHANNELS), DTYPE)
    terms, moves = 0, tl.full((), 0, tl.int32)
    first_word = 0
    while first_word * 32 < plan.rois:
        hit, pending = take_first_hit(own_hits(work, plan, job, first_word))
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64)
            table = tables + roi * ITEMS
            turn, lattice = (tl.load(table), tl.load(table + 1)), _stored_lattice(table + 2)
            roi += plan.first_roi
            _image, frame, _valid, _fill = _load_frame(rois, roi, turn, pooling, factor)
            shadow = _shadow(frame, left, top, zero + WIDTH, zero + HEIGHT)
            hit, pending = take_first_hit(pending)
            first_bin = 0
            while first_bin < rows * columns:
                bins = _bins_near(frame, shadow, first_bin, rows, columns, middle_x, middle_y)
                while bins != 0:
                    number = first_bin + lowest_bit(bins)
                    bins &= bins - 1
                    row, column = number // columns, number % columns
                    place = row.to(tl.int64) * grad.y_stride + column.to(tl.int64) * grad.x_stride
                    upstream = tl.load(planes + (roi * grad.image_stride + place)).to(DTYPE)
                    weights = _cell_weights(frame, lattice, shadow, row, column, x.to(DTYPE), y.to(DTYPE))[
                        None, :, None
                    ]
                    total = tl.where(weights > 0, tl.fma(upstream, weights, total), total)
                    terms += 1
                    if terms == BLOCK_TERMS:
                        total = set_aside(work, plan, job, total, moves, tile, ADD)
                        terms, moves = 0, moves + 1
                first_bin += CANDIDATES
        first_word += WORDS

    total, complete, held = join_parts(work, plan, job, total, moves)
    if complete:
        store_tile(tile, total, held | ADD)


def roi_align_rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Tensor:
    (images, channels, height, width), strides, count = input.shape, input.stride(), rois.shape[0]
    rows, columns = bins
    out = input.new_empty(count, channels, rows, columns)
    if count and channels:
        vector = vector_of(channels, strides)
        if vector:
            block, in_a_pass, lines, run, threads = 128, 128, 4, 1, 32
        else:
            block, in_a_pass, lines, run, threads = tuning().roi_align_rotated_channels, 16, 8, 8, 128
        roi_align_rotated_kernel.launch(
            (count * cdiv(rows, run) * cdiv(columns, lines) * cdiv(channels, block),),
            out, Maps(input, *strides), Matrix(rois, *rois.stride()), count, channels,
            Pooling(images, height, width, rows, columns, sampling_ratio, int(aligned), int(clockwise)), scale,
            triton_dtype(input, rois), vector, block, in_a_pass, lines, run, threads=threads,
        )  # fmt: skip
    return out


def roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, shape: Sequence[int], channels_last: bool,
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Tensor:  # fmt: skip
    (images, channels, height, width), (count, _, rows, columns) = shape, grad.shape
    tiles = images * cdiv(height, TILE_HEIGHT) * cdiv(width, TILE_WIDTH)
    if not (tiles and count and channels):
        return empty_features(grad, shape, channels_last).zero_()
    dtype, settings = triton_dtype(grad, rois), tuning()
    item_words, part_load = dtype.primitive_bitwidth // 32, settings.roi_align_rotated_backward_part_load
    block = settings.roi_align_rotated_backward_channels // item_words  # the sums must fit in registers
    sum_words, table_words = TILE_HEIGHT * TILE_WIDTH * block * item_words, TABLE_ITEMS * item_words
    rounds = plan_rounds(count, tiles, cdiv(channels, block), sum_words, rows * columns, part_load, table_words, True)
    boxes = Matrix(rois, *rois.stride())
    pooling = Pooling(images, height, width, rows, columns, sampling_ratio, int(aligned), int(clockwise))
    result = empty_features(grad if len(rounds) == 1 else between_rounds(grad), shape, channels_last)
    work = grad.new_empty(rounds[0].words, dtype=torch.int32)
    for plan, _, grid in rounds:
        programs = plan.groups + cdiv(plan.rois, TURNED_ROIS)
        roi_align_rotated_plan_kernel.launch(
            (programs,), work, plan, boxes, pooling, scale, dtype, TURNED_ROIS, part_load
        )
        roi_align_rotated_backward_kernel.launch(
            grid, work, plan, Maps(result, *result.stride()), Maps(grad, *grad.stride()), boxes, channels, pooling,
            scale, dtype, block, plan.first_roi > 0,
        )  # fmt: skip
    return result if len(rounds) == 1 else result.to(grad.dtype)
