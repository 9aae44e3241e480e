"""RoIAlign's backward pass as a gather: no float atomics, no zero fill, and sums in a fixed order.

The maps of all levels and images are cut into tiles, numbered in one sequence. Two launches:

1. `roi_align_plan_kernel` makes the plan of `_tile_plan`. Its other programs tabulate, for each RoI and axis, the
   weight of every cell in every bin. Channels share them.
2. `roi_align_backward_kernel` owns a tile for a block of channels, adds up its RoIs in registers and stores once.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import cdiv, rounded, triton_dtype
from tritonops.kernels.common.exact import pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._layout import last_axis_first
from tritonops.kernels.roi._pyramid import alike_levels, load_roi_on_level, pick, pick_field, relative_scales
from tritonops.kernels.roi._roi_align_samples import Sampling, sample_taps, samples_between, split_axis
from tritonops.kernels.roi._tile_plan import (
    BLOCK_TERMS,
    WORDS,
    Round,
    between_rounds,
    fold_long_sums,
    join_parts,
    locate_tile,
    own_hits,
    plan_rounds,
    take_job,
    tiles_of_group,
    write_plan,
)

TILE_HEIGHT, TILE_WIDTH = 4, 16
TABLE_CELLS = 32  # are tabulated at once: a whole number of tiles along either axis
ROWS, COLUMNS, CELLS = tl.constexpr(TILE_HEIGHT), tl.constexpr(TILE_WIDTH), tl.constexpr(TABLE_CELLS)
BINS = tl.constexpr(8)  # are tabulated at once
ROI_LOAD = tl.constexpr(8)  # what it costs to turn to a RoI, in bins
NO_HIT = tl.constexpr(32 * WORDS.value)
Rows = tuple[tuple[int, ...], ...]


@kernel(aligned=["cells_y", "cells_x"])
def roi_align_plan_kernel(
    work, plan, rois, levels, images, cells_y, cells_x, sampling, scale: tl.float64, scales, split_area: tl.float64,
    DTYPE: tl.constexpr, PART_LOAD: tl.constexpr,
) -> None:  # fmt: skip
    """`levels` has (height, width, first tile) for each. The tables cover `cells_y` rows and `cells_x` columns."""
    factor = pair_of_argument(scale, DTYPE)
    pyramid = plan.first_roi, rois, levels, images, sampling, factor, scales, rounded(split_area, DTYPE)
    program = tl.program_id(0)
    if program < plan.groups:
        level, image, top, left = _locate_tile(levels, tiles_of_group(plan, program))
        bins = sampling.bins_y.to(tl.float32) * sampling.bins_x
        corners = level * images + image, top, left
        write_plan(work, plan, program, corners, pyramid, bins, _reach, ROWS, COLUMNS, PART_LOAD, ROI_LOAD)
    else:
        roi, along_x = ((program - plan.groups) // 2).to(tl.int64), (program - plan.groups) % 2
        weights, bin_ranges = _tables(work, roi, cells_y, cells_x, sampling.bins_y, sampling.bins_x, DTYPE)
        _tabulate(weights, bin_ranges, roi, along_x, pyramid, cells_y, cells_x)


@triton.jit
def _tables(work, roi, cells_y, cells_x, bins_y, bins_x, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A RoI's two tables, which are filled in only near it:

    - weights [bins_y * cells_y + bins_x * cells_x];
    - bin ranges [2, cells_y + cells_x]: the first bin that reads a cell, and the one after the last.
    """
    weights = bins_y.to(tl.int64) * cells_y + bins_x.to(tl.int64) * cells_x
    bin_ranges = work + roi * (2 * (cells_y + cells_x) + weights * (DTYPE.primitive_bitwidth // 32))
    return (bin_ranges + 2 * (cells_y + cells_x)).to(tl.pointer_type(DTYPE)), bin_ranges


@triton.jit
def _cells_read(axis, bins, size) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last."""
    start, end = axis[0], axis[0] + axis[1] * bins
    slack = 5e-7 * tl.abs(start) + 5e-7 * tl.abs(end)  # more than rounding moves a sample
    low = tl.minimum(tl.maximum(tl.minimum(start, end) - slack, 0), tl.maximum(size - 1, 0)).to(tl.int32)
    return low, tl.minimum(tl.maximum(tl.maximum(start, end) + slack, 0) + 1, size - 1).to(tl.int32)


@triton.jit
def _reach(roi, pyramid) -> tuple[tl.tensor, ...]:
    first_roi, rois, levels, images, sampling, scale, scales, split_area = pyramid
    bins_y, bins_x, ratio, aligned = sampling
    level, image, x1, y1, x2, y2, valid, _fill = load_roi_on_level(
        rois, first_roi + roi, images, scale, scales, split_area
    )
    height, width = pick_field(levels, level, 0), pick_field(levels, level, 1)
    top, bottom = _cells_read(split_axis(y1, y2, bins_y, height, ratio, aligned), bins_y, height)
    left, right = _cells_read(split_axis(x1, x2, bins_x, width, ratio, aligned), bins_x, width)
    return tl.where(valid, level * images + image, -1), top, bottom + 1, left, right + 1


@triton.jit
def _tabulate(weights, bin_ranges, roi, along_x, pyramid, cells_y, cells_x) -> None:
    DTYPE: tl.constexpr = weights.dtype.element_ty
    first_roi, rois, levels, images, sampling, scale, scales, split_area = pyramid
    level, _image, x1, y1, x2, y2, _valid, _fill = load_roi_on_level(
        rois, first_roi + roi, images, scale, scales, split_area
    )
    is_x = along_x == 1
    size = tl.where(is_x, pick_field(levels, level, 1), pick_field(levels, level, 0))
    bins, cells = tl.where(is_x, sampling.bins_x, sampling.bins_y), tl.where(is_x, cells_x, cells_y)
    start = tl.where(is_x, x1[0], y1[0]), tl.where(is_x, x1[1], y1[1])
    end = tl.where(is_x, x2[0], y2[0]), tl.where(is_x, x2[1], y2[1])
    axis = split_axis(start, end, bins, size, sampling.ratio, sampling.aligned)
    weights += along_x * sampling.bins_y.to(tl.int64) * cells_y
    bin_ranges += along_x * cells_y
    low, high = _cells_read(axis, bins, size)

    first_cell = low // CELLS * CELLS
    while first_cell <= high:
        cell = first_cell + tl.arange(0, CELLS)[None, :]
        first_bin, stop_bin = tl.full((BINS, CELLS), bins, tl.int32), tl.full((BINS, CELLS), 0, tl.int32)
        bin_block = 0
        while bin_block < bins:
            bin_index = bin_block + tl.arange(0, BINS)[:, None]
            first, count = samples_between(axis, bin_index, first_cell - 1, first_cell + CELLS)
            count = tl.where(bin_index < bins, count, 0)
            weight = tl.full((BINS, CELLS), 0, DTYPE)
            step, steps = 0, tl.max(count)
            while step < steps:
                before, own_share, next_share = sample_taps(axis, bin_index, first + step, step < count)
                weight += tl.where(cell == before, own_share, tl.where(cell == before + 1, next_share, 0))
                step += 1
            tl.store(weights + bin_index.to(tl.int64) * cells + cell, weight, bin_index < bins)
            first_bin = tl.where(weight > 0, tl.minimum(first_bin, bin_index), first_bin)
            stop_bin = tl.where(weight > 0, bin_index + 1, stop_bin)
            bin_block += BINS
        tl.store(bin_ranges + cell, tl.min(first_bin, 0, keep_dims=True))
        tl.store(bin_ranges + cells_y + cells_x + cell, tl.max(stop_bin, 0, keep_dims=True))
        first_cell += CELLS


@kernel(threads=32, fusion=True, aligned=["maps", "cells_y", "cells_x"])
def roi_align_backward_kernel(
    work, plan, maps, levels, own_levels, grad, channels, cells_y, cells_x, bins_y, bins_x,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """A thread holds one column of the tile. For each row of bins it gathers the few bins that read that column,
    and spreads their sum over the tile's rows. `maps` are dense."""
    job = take_job(work, plan)
    level, image, top, left = _locate_tile(levels, job.tile)
    if (job.tile < 0) | ((own_levels >> level) & 1 == 0):
        return
    row = top + tl.arange(0, ROWS)
    column = left + tl.arange(0, COLUMNS)
    channel = job.block * CHANNELS + tl.arange(0, CHANNELS)
    planes = grad.data + plan.first_roi.to(tl.int64) * grad.image_stride
    planes += tl.minimum(channel, channels - 1).to(tl.int64)[None, :, None] * grad.channel_stride

    sums = tl.zeros((ROWS, CHANNELS, COLUMNS), DTYPE)
    earlier, terms = tl.zeros_like(sums), tl.full((), 0, tl.int32)
    first_word = 0
    while first_word * 32 < plan.rois:
        hit, pending = _take_first_hit(own_hits(work, plan, job, first_word))
        first_tap = 0
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64)
            weights, first_bins = _tables(work, roi, cells_y, cells_x, bins_y, bins_x, DTYPE)
            stop_bins = first_bins + cells_y + cells_x
            bin_y, stop_y = tl.min(tl.load(first_bins + row)), tl.max(tl.load(stop_bins + row))
            first_x, stop_x = tl.load(first_bins + cells_y + column), tl.load(stop_bins + cells_y + column)
            first_x += first_tap
            taps = tl.max(stop_x - first_x)
            weights_y = weights + bin_y.to(tl.int64) * cells_y
            weights_x = weights + bins_y.to(tl.int64) * cells_y + column + first_x.to(tl.int64) * cells_x
            bin_row = roi * grad.image_stride + bin_y.to(tl.int64) * grad.y_stride
            bin_row += first_x.to(tl.int64) * grad.x_stride
            if taps > BLOCK_TERMS:  # the next turn takes more of this RoI's bins
                taps, first_tap = tl.minimum(taps, BLOCK_TERMS), first_tap + BLOCK_TERMS
            else:
                hit, pending = _take_first_hit(pending)
                first_tap = 0
            while bin_y < stop_y:
                weight_y = tl.load(weights_y + row)[:, None, None]
                spread = tl.full((1, CHANNELS, COLUMNS), 0, DTYPE)
                tap, tap_weights, offset = 0, weights_x, bin_row
                while tap < taps:
                    for _ in tl.static_range(2):
                        reads = tap < stop_x - first_x
                        weight_x = tl.load(tap_weights, reads, other=0)[None, None, :]
                        bins = last_axis_first(planes, offset[None, None, :])
                        upstream = tl.load(bins, reads[None, None, :], other=0).to(DTYPE)
                        spread = tl.fma(upstream, tl.broadcast_to(weight_x, spread.shape), spread)
                        tap, tap_weights = tap + 1, tap_weights + cells_x
                        # With a fixed step the compiler keeps a running pointer for each channel and tap.
                        offset += tl.where(reads, grad.x_stride, 0)
                # Not a product with 0, which would carry an infinite gradient to rows outside the bin.
                added = tl.fma(tl.broadcast_to(weight_y, sums.shape), tl.broadcast_to(spread, sums.shape), sums)
                sums = tl.where(weight_y > 0, added, sums)
                bin_y, weights_y, bin_row = bin_y + 1, weights_y + cells_y, bin_row + grad.y_stride
                earlier, sums, terms = fold_long_sums(earlier, sums, terms + 1)
        first_word += WORDS

    sums, complete = join_parts(work, plan, job, earlier + sums)
    if not complete:
        return
    height, width = pick_field(levels, level, 0), pick_field(levels, level, 1)
    y, c, x = row[:, None, None].to(tl.int64), channel[None, :, None].to(tl.int64), column[None, None, :]
    out = pick(maps, level) + image.to(tl.int64) * channels * height * width
    if CHANNELS_LAST:
        out = out + (y * width + x) * channels + c
    else:
        out = last_axis_first(out + (y * width + x), c * (height.to(tl.int64) * width))
    inside = (y < height) & (x < width) & (c < channels)
    if ADD:
        sums += tl.load(out, inside).to(DTYPE)
        tl.debug_barrier()
    tl.store(out, sums, inside)


@triton.jit
def _take_first_hit(words) -> tuple[tl.tensor, tl.tensor]:
    """The position of the first set bit or else `NO_HIT`, and the words without it."""
    lowest = words & -words
    exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255
    position = tl.where(words != 0, tl.arange(0, WORDS) * 32 + exponent - 127, NO_HIT)
    first = tl.min(position)
    return first, tl.where(position == first, words ^ lowest, words)


@triton.jit
def _locate_tile(levels, tile) -> tuple[tl.tensor, ...]:
    """A tile's level, image, first row and first column."""
    level = tl.zeros_like(tile)
    for other in tl.static_range(1, len(levels)):
        level += (tile >= levels[other][2]).to(tl.int32)
    height, width = pick_field(levels, level, 0), pick_field(levels, level, 1)
    image, top, left = locate_tile(tile - pick_field(levels, level, 2), height, width, ROWS, COLUMNS)
    return level, image, top, left


def roi_align_backward(
    grad: Tensor, rois: Tensor, templates: Sequence[Tensor], channels_last: Sequence[bool],
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> list[Tensor]:  # fmt: skip
    shape, dtype, settings = grad.shape, triton_dtype(rois, *templates), tuning()
    _, channels, bins_y, bins_x = shape
    block, part_load = settings.roi_align_backward_channels, settings.roi_align_backward_part_load
    rounds, shapes, levels, cells_y, cells_x = _tiling(
        dtype.primitive_bitwidth // 32, block, part_load, shape, *map(Tensor.size, templates)
    )
    likes = map(between_rounds, templates) if len(rounds) > 1 else templates
    results = tuple(map(empty_features, likes, shapes, channels_last))
    if not rounds:
        return [result.zero_() for result in results]

    work = grad.new_empty(rounds[0].words, dtype=torch.int32)
    for plan, _, grid in rounds:
        roi_align_plan_kernel.launch(
            (plan.groups + 2 * plan.rois,), work, plan, Matrix(rois, *rois.stride()), levels, shapes[0][0],
            cells_y, cells_x, Sampling(bins_y, bins_x, sampling_ratio, int(aligned)),
            scales[0], relative_scales(scales), split_area, dtype, part_load,
        )  # fmt: skip
        for last, maps, own_levels in alike_levels(results, results, channels_last):
            roi_align_backward_kernel.launch(
                grid, work, plan, maps, levels, own_levels, Maps(grad, *grad.stride()), channels, cells_y, cells_x,
                bins_y, bins_x, dtype, block, last, plan.first_roi > 0,
            )  # fmt: skip
    if len(rounds) == 1:
        return list(results)
    return [result.to(template.dtype) for result, template in zip(results, templates, strict=True)]


@functools.lru_cache(256)
def _tiling(
    item_words: int, block: int, part_load: int, grad: torch.Size, *templates: torch.Size
) -> tuple[tuple[Round, ...], Rows, Rows, int, int]:
    """The rounds, the maps' shapes, the kernels' `levels`, and the rows and columns that the tables cover."""
    count, channels, bins_y, bins_x = grad
    shapes = tuple((images, channels, height, width) for images, _, height, width in templates)
    levels, tiles = [], 0
    for images, _, height, width in shapes:
        levels.append((height, width, tiles))
        tiles += images * cdiv(height, TILE_HEIGHT) * cdiv(width, TILE_WIDTH)
    if not (tiles and count and channels):
        return (), shapes, (), 0, 0
    cells_y, cells_x = (cdiv(max(shape[axis] for shape in shapes), TABLE_CELLS) * TABLE_CELLS for axis in (2, 3))
    sum_words = TILE_HEIGHT * TILE_WIDTH * block * item_words
    table_words = (bins_y * cells_y + bins_x * cells_x) * item_words + 2 * (cells_y + cells_x)
    roi_load = bins_y * bins_x + ROI_LOAD.value
    rounds = plan_rounds(count, tiles, cdiv(channels, block), sum_words, roi_load, part_load, table_words)
    return rounds, shapes, tuple(levels), cells_y, cells_x
