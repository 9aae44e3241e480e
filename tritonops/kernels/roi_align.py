"""RoIAlign's forward pass, on one map or on all levels of a pyramid at once.

A program pools up to 8 x 8 bins of one RoI for a block of channels, which share its positions and weights. The cells
that a row of bins reads lie side by side across a warp, so that a load touches one row of the map, or with
channels_last a few whole cells. Each thread keeps its own sums until the end.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._layout import last_axis_first
from tritonops.kernels._math import cdiv, triton_dtype
from tritonops.kernels._pyramid import alike_levels, load_roi_on_level, packed, pick, relative_scales, unpack
from tritonops.kernels._roi_align_backward import roi_align_backward
from tritonops.kernels._sampling import sample_taps, samples_between, split_axis
from tritonops.ops._rois import is_channels_last

__all__ = ["pyramid_roi_align", "roi_align", "roi_align_backward"]

BINS = tl.constexpr(8)
PROGRAM_CHANNELS = tl.constexpr(64)  # in several passes, which share the setup
VECTOR = 8  # channels that are loaded at once, if they are adjacent and aligned


@triton.jit(
    do_not_specialize=[
        "own_levels", "roi_stride", "coordinate_stride", "roi_count", "images", "channel_groups",
        "bins_y", "bins_x", "sampling_ratio", "aligned",
    ],
    do_not_specialize_on_alignment=["rois"],
)  # fmt: skip
def roi_align_kernel(
    maps, layouts, own_levels, rois, roi_stride, coordinate_stride, out, roi_count, images, channel_groups,
    bins_y, bins_x, sampling_ratio, aligned, scale: tl.float64, scales, split_area: tl.float64,
    DTYPE: tl.constexpr, CHANNELS_LAST: tl.constexpr, GROUP: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """The channel count and the image, row and column strides are in units of `GROUP`, which proves their alignment."""
    # Channel blocks vary slowest, so the programs that run together share a small part of the maps.
    blocks_x, blocks_y = tl.cdiv(bins_x, BINS), tl.cdiv(bins_y, BINS)
    rest, block_x = tl.program_id(0) // blocks_x, tl.program_id(0) % blocks_x
    rest, block_y = rest // blocks_y, rest % blocks_y
    channel_block, roi = rest // roi_count, (rest % roi_count).to(tl.int64)
    level, image, x1, y1, x2, y2, valid, fill = load_roi_on_level(
        rois + roi * roi_stride, coordinate_stride, images, scale, scales, split_area, DTYPE
    )
    if (own_levels >> level) & 1 == 0:
        return
    height, width = unpack(layouts, level, 0), unpack(layouts, level, 1)
    row_stride, column_stride = unpack(layouts, level, 4), unpack(layouts, level, 5)
    planes = pick(maps, level) + image * unpack(layouts, level, 2) * GROUP
    channel_stride, channels = unpack(layouts, level, 3), channel_groups * GROUP

    bin_y = block_y * BINS + tl.arange(0, BINS)[None, :, None]
    tap = tl.arange(0, BINS * TAPS)[None, None, :]
    bin_x = block_x * BINS + tap // TAPS
    y_axis = split_axis(y1, y2, bins_y, height, sampling_ratio, aligned)
    x_axis = split_axis(x1, x2, bins_x, width, sampling_ratio, aligned)
    first_y, count_y = samples_between(y_axis, bin_y, -1, height)
    first_x, count_x = samples_between(x_axis, bin_x, -1, width)
    count_y, count_x = tl.where(bin_y < bins_y, count_y, 0), tl.where(bin_x < bins_x, count_x, 0)
    steps_y, steps_x = tl.where(valid & (height > 0) & (width > 0), tl.max(count_y), 0), tl.max(count_x)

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
        step_y = 0
        while step_y < steps_y:
            top, top_share, bottom_share = sample_taps(y_axis, bin_y, first_y + step_y, step_y < count_y)
            row = top.to(tl.int64) * row_stride
            step_x = 0
            while step_x < steps_x:
                sample_x = step_x + tap % TAPS // 2
                left, left_share, right_share = sample_taps(x_axis, bin_x, first_x + sample_x, sample_x < count_x)
                share_x = tl.where(tap % 2 == 0, left_share, right_share)
                cell = row + (left + tap % 2).to(tl.int64) * column_stride
                sums = _add_cells(sums, plane, cell * GROUP, top_share * share_x, exists, CHANNELS_LAST)
                sums = _add_cells(
                    sums, plane, (cell + row_stride) * GROUP, bottom_share * share_x, exists, CHANNELS_LAST
                )
                step_x += TAPS // 2
            step_y += 1
        means = _add_neighbours(sums)
        if TAPS == 4:
            means = _add_neighbours(means)
        inside = exists & ((bin_y < bins_y) & (out_x < bins_x))
        tl.store(last_axis_first(out, channel.to(tl.int64) * (bins_y.to(tl.int64) * bins_x)), means, inside)
        first_channel += CHANNELS


@triton.jit
def _add_neighbours(sums) -> tl.tensor:
    """Halves the last axis. Unlike a reduction, this leaves no sum repeated across threads."""
    even, odd = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2)))
    return even + odd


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
    return pyramid_roi_align([input], rois, bins_y, bins_x, [scale], 0.0, sampling_ratio, aligned)


def pyramid_roi_align(
    features: Sequence[Tensor], rois: Tensor, bins_y: int, bins_x: int,
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    images, channels = features[0].shape[:2]
    out = features[0].new_empty(len(rois), channels, bins_y, bins_x)
    if not out.numel():
        return out
    dtype = triton_dtype(rois, *features)
    bin_blocks = len(rois) * cdiv(bins_y, BINS.value) * cdiv(bins_x, BINS.value)
    for maps, own_levels in alike_levels(features):
        strides = [level.stride() for level in maps]
        channels_last = is_channels_last(maps[0]) and all(stride[1] == 1 for stride in strides)
        in_vectors = channels_last and not any((channels | n | y | x) % VECTOR for n, _, y, x in strides)
        group = VECTOR if in_vectors else 1
        layouts = tuple(
            packed(*level.shape[2:], n // group, c, y // group, x // group)
            for level, (n, c, y, x) in zip(maps, strides, strict=True)
        )
        block, taps = (32, 2) if channels_last else (16, 4)
        roi_align_kernel[(bin_blocks * cdiv(channels, PROGRAM_CHANNELS.value),)](
            maps, layouts, own_levels, rois, *rois.stride(), out, len(rois), images, channels // group,
            bins_y, bins_x, sampling_ratio, int(aligned), scales[0], relative_scales(scales), split_area,
            dtype, channels_last, group, block, taps, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
    return out
