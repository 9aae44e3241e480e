"""RoIAlign's forward pass, on one map or on all levels of a pyramid at once.

A program pools up to 8 x 8 bins of one RoI for a block of channels, which share its positions and weights. The cells
that a row of bins reads lie side by side across a warp, so that a load touches one row of the map, or with
channels_last a few whole cells. Each thread keeps its own sums for a block of samples, usually all.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, rounded, triton_dtype
from tritonops.kernels.common.exact import add_compensated, pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._layout import add_neighbours, in_vectors, last_axis_first, vector_of
from tritonops.kernels.roi._pyramid import alike_levels, load_roi_on_level, pick_field, relative_scales
from tritonops.kernels.roi._roi_align_backward import roi_align_backward
from tritonops.kernels.roi._roi_align_samples import Sampling, sample_taps, samples_between, split_axis

__all__ = ["pyramid_roi_align", "roi_align", "roi_align_backward"]

BINS = 8
BLOCK = tl.constexpr(12)  # samples along each side of a bin are summed plainly


@kernel(aligned=["maps.data"])
def roi_align_kernel(
    out, maps, sizes, own_levels, rois, roi_count, images, channels, sampling,
    scale: tl.float64, scales, split_area: tl.float64,
    DTYPE: tl.constexpr, VECTOR: tl.constexpr, BINS: tl.constexpr, PROGRAM_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`maps` and `sizes`, as (height, width), have an item for each level. Channels are taken in several passes."""
    CHANNELS_LAST: tl.constexpr = VECTOR > 0
    TAPS: tl.constexpr = 2 if CHANNELS_LAST else 4
    bins_y, bins_x, sampling_ratio, aligned = sampling
    # Channel blocks vary slowest, so the programs that run together share a small part of the maps.
    blocks_x, blocks_y = tl.cdiv(bins_x, BINS), tl.cdiv(bins_y, BINS)
    rest, block_x = tl.program_id(0) // blocks_x, tl.program_id(0) % blocks_x
    rest, block_y = rest // blocks_y, rest % blocks_y
    channel_block, roi = rest // roi_count, (rest % roi_count).to(tl.int64)
    level, image, x1, y1, x2, y2, valid, fill = load_roi_on_level(
        rois, roi, images, pair_of_argument(scale, DTYPE), scales, rounded(split_area, DTYPE)
    )
    if (own_levels >> level) & 1 == 0:
        return
    height, width = pick_field(sizes, level, 0), pick_field(sizes, level, 1)
    planes = pick_field(maps, level, 0) + image * in_vectors(pick_field(maps, level, 1), VECTOR)
    channel_stride, channels = pick_field(maps, level, 2), in_vectors(channels, VECTOR)
    row_stride = in_vectors(pick_field(maps, level, 3), VECTOR)
    column_stride = in_vectors(pick_field(maps, level, 4), VECTOR)

    bin_y = block_y * BINS + tl.arange(0, BINS)[None, :, None]
    tap = tl.arange(0, BINS * TAPS)[None, None, :]
    bin_x = block_x * BINS + tap // TAPS
    y_axis = split_axis(y1, y2, bins_y, height, sampling_ratio, aligned)
    x_axis = split_axis(x1, x2, bins_x, width, sampling_ratio, aligned)
    first_y, count_y = samples_between(y_axis, bin_y, -1, height)
    first_x, count_x = samples_between(x_axis, bin_x, -1, width)
    count_y, count_x = tl.where(bin_y < bins_y, count_y, 0), tl.where(bin_x < bins_x, count_x, 0)
    steps_y, steps_x = tl.where(valid & (height > 0) & (width > 0), tl.max(count_y), 0), tl.max(count_x)
    rows = y_axis, bin_y, first_y, count_y, row_stride
    columns = x_axis, bin_x, first_x, count_x, column_stride

    out_x = block_x * BINS + tl.arange(0, BINS)[None, None, :]
    out += (roi * channels * bins_y + bin_y) * bins_x + out_x
    inside, out_stride = (bin_y < bins_y) & (out_x < bins_x), bins_y.to(tl.int64) * bins_x
    first_channel = channel_block * PROGRAM_CHANNELS
    stop_channel = tl.minimum(first_channel + PROGRAM_CHANNELS, channels)
    if tl.maximum(steps_y, steps_x) <= BLOCK:
        first_taps = _first_taps(rows, columns, 0, 0, TAPS)
        while first_channel < stop_channel:
            channel = first_channel + tl.arange(0, 32 if CHANNELS_LAST else 16)[:, None, None]
            plane, exists = _planes(planes, channel, channels, channel_stride, CHANNELS_LAST), channel < channels
            means = _sum_block(plane, exists, rows, columns, first_taps, 0, steps_y, 0, steps_x, fill, CHANNELS_LAST)
            tl.store(last_axis_first(out, channel.to(tl.int64) * out_stride), means, exists & inside)
            first_channel += channel.shape[0]
    else:
        # Fewer channels at a time leave registers for the compensation.
        while first_channel < stop_channel:
            few = first_channel + tl.arange(0, 16 if CHANNELS_LAST else 8)[:, None, None]
            few_planes = _planes(planes, few, channels, channel_stride, CHANNELS_LAST)
            total = _sum_blocks(few_planes, few < channels, rows, columns, steps_y, steps_x, fill, TAPS, CHANNELS_LAST)
            tl.store(last_axis_first(out, few.to(tl.int64) * out_stride), total, (few < channels) & inside)
            first_channel += few.shape[0]


@triton.jit
def _planes(planes, channel, channels, channel_stride, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    if CHANNELS_LAST:
        return planes + channel
    else:
        return planes + tl.minimum(channel, channels - 1).to(tl.int64) * channel_stride


@triton.jit
def _column_taps(columns, step, TAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns that a row of bins reads in one step, and their shares."""
    axis, bin_x, first, count, _stride = columns
    tap = tl.arange(0, bin_x.shape[2])[None, None, :]
    sample = step + tap % TAPS // 2
    left, left_share, right_share = sample_taps(axis, bin_x, first + sample, sample < count)
    return left + tap % 2, tl.where(tap % 2 == 0, left_share, right_share)


@triton.jit
def _first_taps(rows, columns, step_y, step_x, TAPS: tl.constexpr) -> tuple:
    axis, bin_y, first, count, _stride = rows
    return sample_taps(axis, bin_y, first + step_y, step_y < count), _column_taps(columns, step_x, TAPS)


@triton.jit
def _sum_blocks(
    plane, exists, rows, columns, steps_y, steps_x, fill, TAPS: tl.constexpr, CHANNELS_LAST: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((plane.shape[0], rows[1].shape[1], rows[1].shape[1]), fill.dtype) + fill
    lost = tl.zeros_like(total)
    y = 0
    while y < steps_y:
        x = 0
        while x < steps_x:
            taps = _first_taps(rows, columns, y, x, TAPS)
            stop_y, stop_x = tl.minimum(y + BLOCK, steps_y), tl.minimum(x + BLOCK, steps_x)
            block = _sum_block(plane, exists, rows, columns, taps, y, stop_y, x, stop_x, fill, CHANNELS_LAST)
            total, lost = add_compensated(total, lost, block)
            x += BLOCK
        y += BLOCK
    return total


@triton.jit
def _sum_block(
    plane, exists, rows, columns, first_taps, from_y, stop_y, from_x, stop_x, fill, CHANNELS_LAST: tl.constexpr
) -> tl.tensor:
    """The part of each bin's mean that a block of its samples makes up."""
    TAPS: tl.constexpr = 2 if CHANNELS_LAST else 4
    y_axis, bin_y, first_y, count_y, row_stride = rows
    sums = tl.full((plane.shape[0], bin_y.shape[1], bin_y.shape[1] * TAPS), fill, fill.dtype)
    next_top, next_top_share, next_bottom_share = first_taps[0]
    step_y = tl.full((), 0, tl.int32) + from_y
    while step_y < stop_y:
        top, top_share, bottom_share = next_top, next_top_share, next_bottom_share
        step_y += 1
        if step_y < stop_y:
            next_top, next_top_share, next_bottom_share = sample_taps(y_axis, bin_y, first_y + step_y, step_y < count_y)
        # Where the next sample reads this one's lower row too, it does so for both.
        passes_on = (step_y < stop_y) & ((next_top == top) | (next_top == top + 1))
        next_top_share += tl.where(passes_on & (next_top > top), bottom_share, 0)
        next_bottom_share += tl.where(passes_on & (next_top == top), bottom_share, 0)
        bottom_share = tl.where(passes_on, 0, bottom_share)
        reads_bottom = tl.max(bottom_share) > 0
        row = top.to(tl.int64) * row_stride
        column, share_x = first_taps[1]
        step_x = tl.full((), 0, tl.int32) + from_x
        while step_x < stop_x:
            cell = row + column.to(tl.int64) * columns[4]
            sums = _add_cells(sums, plane, cell, top_share * share_x, exists, CHANNELS_LAST)
            if reads_bottom:
                sums = _add_cells(sums, plane, cell + row_stride, bottom_share * share_x, exists, CHANNELS_LAST)
            step_x += TAPS // 2
            if step_x < stop_x:
                column, share_x = _column_taps(columns, step_x, TAPS)
    means = add_neighbours(sums)
    if TAPS == 4:
        means = add_neighbours(means)
    return means


@triton.jit
def _add_cells(sums, plane, cell, weight, exists, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    if CHANNELS_LAST:
        values = tl.load(plane + cell, (weight > 0) & exists, other=0)
    else:
        values = tl.load(last_axis_first(plane, cell), weight > 0, other=0)
    return tl.fma(values.to(sums.dtype), tl.broadcast_to(weight, sums.shape), sums)


def roi_align(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    (images, channels, height, width), strides, count = input.shape, input.stride(), rois.shape[0]
    out = input.new_empty(count, channels, bins_y, bins_x)
    if count and channels:
        settings = tuning()
        block = settings.roi_align_channels
        own_levels, relative_scales, split_area = 1, (1.0,), 0.0  # a pyramid of one map
        roi_align_kernel.launch(
            (count * cdiv(bins_y, BINS) * cdiv(bins_x, BINS) * cdiv(channels, block),),
            out, (Maps(input, *strides),), ((height, width),), own_levels, Matrix(rois, *rois.stride()), count, images,
            channels, Sampling(bins_y, bins_x, sampling_ratio, int(aligned)), scale, relative_scales, split_area,
            triton_dtype(rois, input), vector_of(channels, strides), BINS, block, threads=settings.roi_align_threads,
        )  # fmt: skip
    return out


def pyramid_roi_align(
    features: Sequence[Tensor], rois: Tensor, bins_y: int, bins_x: int,
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    count, levels, sizes, vectors = rois.shape[0], [], [], []
    for level in features:
        (images, channels, height, width), strides = level.shape, level.stride()
        levels.append(Maps(level, *strides))
        sizes.append((height, width))
        vectors.append(vector_of(channels, strides))
    out = features[0].new_empty(count, channels, bins_y, bins_x)
    if count and channels:
        settings = tuning()
        block = settings.roi_align_channels
        for vector, maps, own_levels in alike_levels(tuple(levels), features, vectors):
            roi_align_kernel.launch(
                (count * cdiv(bins_y, BINS) * cdiv(bins_x, BINS) * cdiv(channels, block),),
                out, maps, tuple(sizes), own_levels, Matrix(rois, *rois.stride()), count, images, channels,
                Sampling(bins_y, bins_x, sampling_ratio, int(aligned)), scales[0], relative_scales(scales), split_area,
                triton_dtype(rois, *features), vector, BINS, block, threads=settings.roi_align_threads,
            )  # fmt: skip
    return out
