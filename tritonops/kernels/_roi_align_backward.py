"""RoIAlign's backward pass as a gather: no atomics, no zero fill, and sums in the order of the RoIs.

The maps of all levels and images are cut into tiles, numbered in one sequence. Three launches:

1. `roi_weights_kernel` tabulates, for each RoI and axis, the weight of every cell in every bin. Channels share them.
2. `tile_hits_kernel` sets a bit for each RoI that reaches a tile.
3. `roi_align_backward_kernel` owns a tile for a block of channels, adds up those RoIs in registers and stores once.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._layout import last_axis_first
from tritonops.kernels._math import cdiv
from tritonops.kernels._pyramid import alike_levels, load_roi_on_level, packed, pick, relative_scales, unpack
from tritonops.kernels._sampling import sample_taps, samples_between, split_axis
from tritonops.ops._rois import empty_features, is_channels_last

ROWS, COLUMNS, CHANNELS = tl.constexpr(4), tl.constexpr(16), tl.constexpr(32)
CELLS = tl.constexpr(32)  # are tabulated at once: a whole number of tiles along either axis
BINS = tl.constexpr(8)  # are tabulated at once
WORDS = tl.constexpr(32)  # of 32 hit bits, are read at once
TILES = tl.constexpr(4)  # get their hit bits from one program
NO_HIT = tl.constexpr(32 * WORDS.value)
WORK_BYTES = 256 << 20  # more RoIs than fit are taken in several rounds


@triton.jit(
    do_not_specialize=[
        "roi_stride", "coordinate_stride", "roi_count", "images",
        "bins_y", "bins_x", "sampling_ratio", "aligned",
    ],
    do_not_specialize_on_alignment=["rois"],
)  # fmt: skip
def roi_weights_kernel(
    rois, roi_stride, coordinate_stride, layouts, weights, bin_ranges, bounds, roi_count, images, cells_y, cells_x,
    bins_y, bins_x, sampling_ratio, aligned, scale: tl.float64, scales, split_area: tl.float64,
) -> None:  # fmt: skip
    """Fills in, for one axis of one RoI and only near it:

    - `weights` [RoI, bins_y * cells_y + bins_x * cells_x];
    - `bin_ranges` [RoI, 2, cells_y + cells_x]: the first bin that reads a cell, and the one after the last;
    - `bounds` [5, RoI]: level * images + image or else -1, then the first and last row and column.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    roi, along_x = tl.program_id(0).to(tl.int64), tl.program_id(1)
    level, image, x1, y1, x2, y2, valid, _fill = load_roi_on_level(
        rois + roi * roi_stride, coordinate_stride, images, scale, scales, split_area, DTYPE
    )
    is_x = along_x == 1
    size = tl.where(is_x, unpack(layouts, level, 1), unpack(layouts, level, 0)).to(tl.int32)
    bins, cells = tl.where(is_x, bins_x, bins_y), tl.where(is_x, cells_x, cells_y)
    axis = split_axis(tl.where(is_x, x1, y1), tl.where(is_x, x2, y2), bins, size, sampling_ratio, aligned)
    weights += _table_start(roi, along_x, bins_y, cells_y, bins_x, cells_x)
    bin_ranges += roi * 2 * (cells_y + cells_x) + along_x * cells_y

    start, end = axis[0], axis[0] + axis[1] * bins
    low = tl.minimum(tl.maximum(tl.minimum(start, end), 0), tl.maximum(size - 1, 0)).to(tl.int32)
    high = tl.minimum(tl.maximum(tl.maximum(start, end), 0) + 1, size - 1).to(tl.int32)
    tl.store(bounds + roi, tl.where(valid, level * images + image, -1), along_x == 0)
    tl.store(bounds + (1 + 2 * along_x) * roi_count + roi, low)
    tl.store(bounds + (2 + 2 * along_x) * roi_count + roi, high)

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


@triton.jit(do_not_specialize=["roi_count", "images", "tiles", "words"])
def tile_hits_kernel(bounds, layouts, hits, roi_count, images, tiles, words) -> None:
    """Fills in `hits` [tiles, words]."""
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None, None]
    level, image, top, left = _locate_tile(layouts, tile)
    bit = tl.arange(0, 32)[None, None, :]
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :, None]
    bounds, exists = bounds + word * 32 + bit, word * 32 + bit < roi_count
    first_row, last_row = tl.load(bounds + roi_count, exists), tl.load(bounds + 2 * roi_count, exists)
    first_column, last_column = tl.load(bounds + 3 * roi_count, exists), tl.load(bounds + 4 * roi_count, exists)
    hit = tl.load(bounds, exists, other=-1) == level * images + image
    hit &= (first_row < top + ROWS) & (last_row >= top) & (first_column < left + COLUMNS) & (last_column >= left)
    bits = tl.sum(hit.to(tl.int32) << bit, 2, keep_dims=True)
    tl.store(hits + tile.to(tl.int64) * words + word, bits, (tile < tiles) & (word < words))


@triton.jit(
    do_not_specialize=[
        "own_levels", "roi_stride", "channel_stride", "bin_y_stride", "bin_x_stride", "tiles", "words", "channels",
        "bins_y", "bins_x",
    ],
    do_not_specialize_on_alignment=["grad"],
)  # fmt: skip
def roi_align_backward_kernel(
    maps, layouts, own_levels, grad, roi_stride, channel_stride, bin_y_stride, bin_x_stride,
    weights, bin_ranges, hits, tiles, words, channels, cells_y, cells_x, bins_y, bins_x,
    CHANNELS_LAST: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """A thread holds one column of the tile. For each row of bins it gathers the few bins that read that column,
    and spreads their sum over the tile's rows."""
    DTYPE: tl.constexpr = weights.dtype.element_ty
    channel_block, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    level, image, top, left = _locate_tile(layouts, tile)
    if (own_levels >> level) & 1 == 0:
        return
    row = top + tl.arange(0, ROWS)
    column = left + tl.arange(0, COLUMNS)
    channel = channel_block * CHANNELS + tl.arange(0, CHANNELS)
    grad += tl.minimum(channel, channels - 1).to(tl.int64)[None, :, None] * channel_stride

    sums = tl.zeros((ROWS, CHANNELS, COLUMNS), DTYPE)
    first_word = 0
    while first_word < words:
        word = tl.arange(0, WORDS)
        pending = tl.load(hits + tile.to(tl.int64) * words + first_word + word, first_word + word < words, other=0)
        hit, pending = _take_first_bit(pending)
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64)
            first_bins = bin_ranges + roi * 2 * (cells_y + cells_x)
            stop_bins = first_bins + cells_y + cells_x
            bin_y, stop_y = tl.min(tl.load(first_bins + row)), tl.max(tl.load(stop_bins + row))
            first_x, stop_x = tl.load(first_bins + cells_y + column), tl.load(stop_bins + cells_y + column)
            taps = tl.max(stop_x - first_x)
            weights_y = weights + _table_start(roi, 0, bins_y, cells_y, bins_x, cells_x) + bin_y.to(tl.int64) * cells_y
            weights_x = weights + _table_start(roi, 1, bins_y, cells_y, bins_x, cells_x) + column
            weights_x += first_x.to(tl.int64) * cells_x
            bin_row = roi * roi_stride + bin_y.to(tl.int64) * bin_y_stride + first_x.to(tl.int64) * bin_x_stride
            hit, pending = _take_first_bit(pending)
            while bin_y < stop_y:
                weight_y = tl.load(weights_y + row)[:, None, None]
                spread = tl.full((1, CHANNELS, COLUMNS), 0, DTYPE)
                tap, tap_weights, offset = 0, weights_x, bin_row
                while tap < taps:
                    for _ in tl.static_range(2):
                        reads = tap < stop_x - first_x
                        weight_x = tl.load(tap_weights, reads, other=0)[None, None, :]
                        bins = last_axis_first(grad, offset[None, None, :])
                        upstream = tl.load(bins, reads[None, None, :], other=0).to(DTYPE)
                        spread = tl.fma(upstream, tl.broadcast_to(weight_x, spread.shape), spread)
                        tap, tap_weights, offset = tap + 1, tap_weights + cells_x, offset + bin_x_stride
                # Not a product with 0, which would carry an infinite gradient to rows outside the bin.
                added = tl.fma(tl.broadcast_to(weight_y, sums.shape), tl.broadcast_to(spread, sums.shape), sums)
                sums = tl.where(weight_y > 0, added, sums)
                bin_y, weights_y, bin_row = bin_y + 1, weights_y + cells_y, bin_row + bin_y_stride
        first_word += WORDS

    height, width = unpack(layouts, level, 0), unpack(layouts, level, 1)
    y, c, x = row[:, None, None].to(tl.int64), channel[None, :, None].to(tl.int64), column[None, None, :]
    out = pick(maps, level) + image.to(tl.int64) * channels * height * width
    if CHANNELS_LAST:
        out = out + (y * width + x) * channels + c
    else:
        out = last_axis_first(out + (y * width + x), c * (height.to(tl.int64) * width))
    inside = (y < height) & (x < width) & (c < channels)
    if ADD:
        sums += tl.load(out, inside)
    tl.store(out, sums, inside)


@triton.jit
def _table_start(roi, along_x, bins_y, cells_y, bins_x, cells_x) -> tl.tensor:
    y_table = bins_y.to(tl.int64) * cells_y
    return roi * (y_table + bins_x.to(tl.int64) * cells_x) + y_table * along_x


@triton.jit
def _locate_tile(layouts, tile) -> tuple[tl.tensor, ...]:
    """A tile's level, image, first row and first column."""
    level = tl.zeros_like(tile)
    for other in tl.static_range(1, len(layouts)):
        level += (tile >= unpack(layouts, other, 2)).to(tl.int32)
    tiles_y = tl.maximum(tl.cdiv(unpack(layouts, level, 0), ROWS), 1)
    tiles_x = tl.maximum(tl.cdiv(unpack(layouts, level, 1), COLUMNS), 1)
    within = tile - unpack(layouts, level, 2)
    return level, within // tiles_x // tiles_y, within // tiles_x % tiles_y * ROWS, within % tiles_x * COLUMNS


@triton.jit
def _take_first_bit(words) -> tuple[tl.tensor, tl.tensor]:
    """The position of the first set bit or else `NO_HIT`, and the words without it."""
    lowest = words & -words
    exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255
    position = tl.where(words != 0, tl.arange(0, WORDS) * 32 + exponent - 127, NO_HIT)
    first = tl.min(position)
    return first, tl.where(position == first, words ^ lowest, words)


def roi_align_backward(
    grad: Tensor, rois: Tensor, templates: Sequence[Tensor], channels_last: Sequence[bool],
    scales: Sequence[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> list[Tensor]:  # fmt: skip
    images, (channels, bins_y, bins_x) = templates[0].shape[0], grad.shape[1:]
    sizes = [template.shape[2:] for template in templates]
    tile_counts = [images * cdiv(h, ROWS.value) * cdiv(w, COLUMNS.value) for h, w in sizes]
    *first_tiles, tiles = itertools.accumulate(tile_counts, initial=0)
    layouts = tuple(packed(*size, first) for size, first in zip(sizes, first_tiles, strict=True))
    cells_y, cells_x = (cdiv(max(lengths), CELLS.value) * CELLS.value for lengths in zip(*sizes, strict=True))
    dtype, table_size = compute_dtype(rois, *templates), bins_y * cells_y + bins_x * cells_x
    bytes_per_roi = table_size * dtype.itemsize + 8 * (cells_y + cells_x) + 20 + tiles // 8
    round_size = max(WORK_BYTES // bytes_per_roi, 1)

    # Sums that pass through memory between rounds must not be rounded to a half type.
    likes = templates if len(rois) <= round_size else [template.to(dtype) for template in templates]
    results = [
        empty_features(like, (images, channels, *size), last)
        for like, size, last in zip(likes, sizes, channels_last, strict=True)
    ]
    if not (tiles and grad.numel()):
        return [result.zero_().to(template.dtype) for result, template in zip(results, templates, strict=True)]
    for start in range(0, len(rois), round_size):
        some_rois, some_grad = rois[start : start + round_size], grad[start : start + round_size]
        count, words = len(some_rois), cdiv(len(some_rois), 32)
        weights = grad.new_empty(count, table_size, dtype=dtype)
        bin_ranges = grad.new_empty(count, 2, cells_y + cells_x, dtype=torch.int32)
        bounds, hits = bin_ranges.new_empty(5, count), bin_ranges.new_empty(tiles, words)
        roi_weights_kernel[(count, 2)](
            some_rois, *rois.stride(), layouts, weights, bin_ranges, bounds, count, images, cells_y, cells_x,
            bins_y, bins_x, sampling_ratio, int(aligned), scales[0], relative_scales(scales), split_area,
            num_warps=2, enable_fp_fusion=False,
        )  # fmt: skip
        tile_hits_kernel[(cdiv(tiles, TILES.value), cdiv(words, WORDS.value))](
            bounds, layouts, hits, count, images, tiles, words
        )
        for maps, own_levels in alike_levels(results):
            roi_align_backward_kernel[(tiles * cdiv(channels, CHANNELS.value),)](
                maps, layouts, own_levels, some_grad, *grad.stride(), weights, bin_ranges, hits, tiles, words,
                channels, cells_y, cells_x, bins_y, bins_x, is_channels_last(maps[0]), start > 0, num_warps=1,
            )  # fmt: skip
    return [result.to(template.dtype) for result, template in zip(results, templates, strict=True)]
