"""RoIAlign's forward pass, on one map or on all levels of a pyramid at once.

A program pools up to 8 x 8 bins of one RoI for a block of channels, which share its positions and weights. The cells
that a row of bins reads lie side by side across a warp, so that a load touches one row of the map, or with
channels_last a few whole cells. Each thread keeps its own sums until the end.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._layout import add_neighbours, in_vectors, last_axis_first, vector_of
from tritonops.kernels._math import cdiv, rounded, triton_dtype
from tritonops.kernels._pyramid import alike_levels, load_roi_on_level, pick_field, relative_scales
from tritonops.kernels._roi_align_backward import roi_align_backward
from tritonops.kernels._sampling import Sampling, sample_taps, samples_between, split_axis
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix

__all__ = ["pyramid_roi_align", "roi_align", "roi_align_backward"]

BINS = 8


@kernel(aligned=["maps.data"])
def roi_align_kernel(
    out, maps, sizes, own_levels, rois, roi_count, images, channels, sampling,
    scale: tl.float64, scales, split_area: tl.float64,
    DTYPE: tl.constexpr, VECTOR: tl.constexpr, BINS: tl.constexpr, PROGRAM_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`maps` and `sizes`, as (height, width), have an item for each level. Channels are taken in several passes."""
    CHANNELS_LAST: tl.constexpr = VECTOR > 0
    CHANNELS: tl.constexpr = 32 if CHANNELS_LAST else 16
    TAPS: tl.constexpr = 2 if CHANNELS_LAST else 4
    bins_y, bins_x, sampling_ratio, aligned = sampling
    # Channel blocks vary slowest, so the programs that run together share a small part of the maps.
    blocks_x, blocks_y = tl.cdiv(bins_x, BINS), tl.cdiv(bins_y, BINS)
    rest, block_x = tl.program_id(0) // blocks_x, tl.program_id(0) % blocks_x
    rest, block_y = rest // blocks_y, rest % blocks_y
    channel_block, roi = rest // roi_count, (rest % roi_count).to(tl.int64)
    level, image, x1, y1, x2, y2, valid, fill = load_roi_on_level(
        rois, roi, images, rounded(scale, DTYPE), scales, rounded(split_area, DTYPE)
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
    first_taps = sample_taps(y_axis, bin_y, first_y, count_y > 0)

    out_x = block_x * BINS + tl.arange(0, BINS)[None, None, :]
    out += (roi * channels * bins_y + bin_y) * bins_x + out_x
    first_channel = channel_block * PROGRAM_CHANNELS
    stop_channel = tl.minimum(first_channel + PROGRAM_CHANNELS, channels)
    while first_channel < stop_channel:
        channel = first_channel + tl.arange(0, CHANNELS)[:, None, None]
        exists = channel < channels
        if CHANNELS_LAST:
            plane = planes + channel
        else:
            plane = planes + tl.minimum(channel, channels - 1).to(tl.int64) * channel_stride
        sums = tl.full((CHANNELS, BINS, BINS * TAPS), fill, DTYPE)
        next_top, next_top_share, next_bottom_share = first_taps
        step_y = 0
        while step_y < steps_y:
            top, top_share, bottom_share = next_top, next_top_share, next_bottom_share
            step_y += 1
            next_top, next_top_share, next_bottom_share = sample_taps(y_axis, bin_y, first_y + step_y, step_y < count_y)
            # Where the next sample reads this one's lower row too, it does so for both.
            passes_on = (step_y < steps_y) & ((next_top == top) | (next_top == top + 1))
            next_top_share += tl.where(passes_on & (next_top > top), bottom_share, 0)
            next_bottom_share += tl.where(passes_on & (next_top == top), bottom_share, 0)
            bottom_share = tl.where(passes_on, 0, bottom_share)
            reads_bottom = tl.max(bottom_share) > 0
            row = top.to(tl.int64) * row_stride
            step_x = 0
            while step_x < steps_x:
                sample_x = step_x + tap % TAPS // 2
                left, left_share, right_share = sample_taps(x_axis, bin_x, first_x + sample_x, sample_x < count_x)
                share_x = tl.where(tap % 2 == 0, left_share, right_share)
                cell = row + (left + tap % 2).to(tl.int64) * column_stride
                sums = _add_cells(sums, plane, cell, top_share * share_x, exists, CHANNELS_LAST)
                if reads_bottom:
                    sums = _add_cells(sums, plane, cell + row_stride, bottom_share * share_x, exists, CHANNELS_LAST)
                step_x += TAPS // 2
        means = add_neighbours(sums)
        if TAPS == 4:
            means = add_neighbours(means)
        inside = exists & ((bin_y < bins_y) & (out_x < bins_x))
        tl.store(last_axis_first(out, channel.to(tl.int64) * (bins_y.to(tl.int64) * bins_x)), means, inside)
        first_channel += CHANNELS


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
        roi_align_kernel.launch(
            (count * cdiv(bins_y, BINS) * cdiv(bins_x, BINS) * cdiv(channels, block),),
            out, (Maps(input, *strides),), ((height, width),), 1, Matrix(rois, *rois.stride()), count, images, channels,
            Sampling(bins_y, bins_x, sampling_ratio, int(aligned)), scale, (1.0,), 0.0,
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
