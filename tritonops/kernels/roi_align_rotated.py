"""RoIAlign of rotated boxes. Backward owns tiles of the map and gathers from the bins that reach them.

In a RoI's own frame, with u along its width and v along its height, the samples are those of an upright RoI, so each
direction is an `axis` of `_sampling`. Only the last step, from (u, v) to the map, mixes the two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._bits import lowest_bit, pack
from tritonops.kernels._layout import add_neighbours, in_vectors, last_axis_first, vector_of
from tritonops.kernels._math import all_finite, cdiv, rounded, sin_cos, triton_dtype
from tritonops.kernels._rois import load_roi
from tritonops.kernels._sampling import axis_from, sample_position, samples_between
from tritonops.kernels._tile_plan import (
    NO_HIT,
    WORDS,
    between_rounds,
    cells_between,
    join_parts,
    locate_tile,
    own_hits,
    plan_rounds,
    store_tile,
    take_first_hit,
    take_job,
    tiles_of_group,
    write_plan,
)
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.ops._rois import empty_features

TILE_HEIGHT, TILE_WIDTH = 4, 8  # a cell for each thread of a warp
TURNED_ROIS = 128  # get their sine and cosine from one program
HEIGHT, WIDTH = tl.constexpr(TILE_HEIGHT), tl.constexpr(TILE_WIDTH)
CANDIDATES = tl.constexpr(32)
FAR = tl.constexpr(1e30)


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


@triton.jit
def _load_angle(rois, roi, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(rois.data + roi * rois.row_stride + 5 * rois.column_stride.to(tl.int64)).to(DTYPE)


@triton.jit
def _load_turn(rois, roi, pooling, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sine and cosine of a RoI's angle."""
    angle = _load_angle(rois, roi, DTYPE)
    sin, cos = sin_cos(tl.where(all_finite((angle,)), tl.where(pooling.clockwise != 0, -angle, angle), 0))
    return sin.to(DTYPE), cos.to(DTYPE)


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
    slack = 2e-6 * (tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h))
    slack = tl.minimum(slack, tl.where(sampling_ratio > 0, FAR, 2.0).to(DTYPE))
    return image, _Frame(x - shift, y - shift, turn[0], turn[1], u, v, share, slack), valid, fill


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
def _on_map(frame, u, v) -> tuple[tl.tensor, ...]:
    """A sample's position, moved onto the map, and whether it counts: whether it was within a cell of it."""
    width, height = frame.u[3], frame.v[3]
    x, y = _turned(frame, u, v)
    counts = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
    x, y = tl.where(counts, x, 0), tl.where(counts, y, 0)
    return tl.minimum(tl.maximum(x, 0), width - 1), tl.minimum(tl.maximum(y, 0), height - 1), counts


@triton.jit
def _bilinear(x, y, cell_x, cell_y) -> tl.tensor:
    return tl.maximum(1 - tl.abs(x - cell_x), 0) * tl.maximum(1 - tl.abs(y - cell_y), 0)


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
    image, frame, valid, fill = _load_frame(rois, roi, turn, pooling, rounded(scale, DTYPE))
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
        total = tl.zeros((CHANNELS, LINES, RUN * SAMPLES * 4), DTYPE)
        m = 0
        while m < b_steps:
            b = sample_position(b_axis, b_bin, b_sample + m)
            n = 0
            while n < a_steps:
                sample = n + place % SAMPLES
                a = sample_position(a_axis, a_bin, a_sample + sample)
                x, y, counts = _on_map(frame, tl.where(along_v, b, a), tl.where(along_v, a, b))
                cell_x, cell_y = x.to(tl.int32) + tap % 2, y.to(tl.int32) + tap // 2 % 2
                weight = _bilinear(x, y, cell_x.to(DTYPE), cell_y.to(DTYPE))
                wanted = counts & (m < b_count) & (sample < a_count) & (weight > 0)
                cells = cell_y.to(tl.int64) * y_stride + cell_x.to(tl.int64) * x_stride
                if CHANNELS_LAST:
                    values = tl.load(plane + cells, wanted & (channel < channels), other=0)
                else:
                    values = tl.load(last_axis_first(plane, cells), wanted, other=0)
                total = tl.fma(tl.broadcast_to(weight, total.shape), values.to(DTYPE), total)
                n += SAMPLES
            m += 1
        sums = add_neighbours(add_neighbours(total))
        if SAMPLES == 2:
            sums = add_neighbours(sums)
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
def _cell_weights(frame, shadow, row, column, cell_x, cell_y) -> tl.tensor:
    """The weight of each of these cells in one bin's mean."""
    first_u, u_count = samples_between(frame.u, column, shadow[0], shadow[1])
    first_v, v_count = samples_between(frame.v, row, shadow[2], shadow[3])
    weights = tl.zeros_like(cell_x)
    m = 0
    while m < v_count:
        v = sample_position(frame.v, row, first_v + m)
        n = 0
        while n < u_count:
            x, y, counts = _on_map(frame, sample_position(frame.u, column, first_u + n), v)
            weights += tl.where(counts, _bilinear(x, y, cell_x, cell_y), 0)
            n += 1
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
    """The programs past the plan's tabulate each RoI's sine and cosine, which take float64 arithmetic."""
    program, arguments = tl.program_id(0), (plan.first_roi, rois, pooling, rounded(scale, DTYPE))
    if program < plan.groups:
        corners = locate_tile(tiles_of_group(plan, program), pooling.height, pooling.width, HEIGHT, WIDTH)
        bins = pooling.rows.to(tl.float32) * pooling.columns
        write_plan(work, plan, program, corners, arguments, bins, _reach, HEIGHT, WIDTH, PART_LOAD, True)
    else:
        roi = (program - plan.groups).to(tl.int64) * ROIS + tl.arange(0, ROIS)
        sin, cos = _load_turn(rois, plan.first_roi + tl.minimum(roi, plan.rois - 1), pooling, DTYPE)
        turns = work.to(tl.pointer_type(DTYPE)) + 2 * roi
        tl.store(turns, sin, roi < plan.rois)
        tl.store(turns + 1, cos, roi < plan.rois)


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
    factor, zero, turns = rounded(scale, DTYPE), tl.zeros_like(left), work.to(tl.pointer_type(DTYPE))
    middle_x, middle_y = left.to(DTYPE) + (WIDTH - 1) * 0.5, top.to(DTYPE) + (HEIGHT - 1) * 0.5
    planes = grad.data + tl.minimum(channel, channels - 1) * grad.channel_stride

    total = tl.zeros((1, HEIGHT * WIDTH, CHANNELS), DTYPE)
    first_word = 0
    while first_word * 32 < plan.rois:
        hit, pending = take_first_hit(own_hits(work, plan, job, first_word))
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64)
            turn = tl.load(turns + 2 * roi), tl.load(turns + 2 * roi + 1)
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
                    weights = _cell_weights(frame, shadow, row, column, x.to(DTYPE), y.to(DTYPE))[None, :, None]
                    total = tl.where(weights > 0, tl.fma(upstream, weights, total), total)
                first_bin += CANDIDATES
        first_word += WORDS

    total, complete = join_parts(work, plan, job, total)
    y, x = y[None, :, None], x[None, :, None]
    if complete:
        store_tile(result, image, channel, y, x, total, channel < channels, pooling.height, pooling.width, ADD)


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
    sum_words, table_words = TILE_HEIGHT * TILE_WIDTH * block * item_words, 2 * item_words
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
