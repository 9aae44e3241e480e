"""RoI max pooling. Forward notes the cell of each maximum; backward owns tiles of the map and gathers from the notes.

The notes, `argmax`, are [K, rows, columns, C], so that backward reads those of neighbouring channels together.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops.kernels.common.arithmetic import cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._bins import cell_range, round_half_away
from tritonops.kernels.roi._rois import load_roi
from tritonops.kernels.roi._tile_plan import (
    BLOCK_TERMS,
    NO_HIT,
    WORDS,
    between_rounds,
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
from tritonops.kernels.roi.outputs import empty_roi_pool_outputs

TILE_HEIGHT, TILE_WIDTH = 2, 8  # a row of float32 fills a memory sector


class Sizes(NamedTuple):
    images: Any
    channels: Any
    height: Any
    width: Any
    rows: Any  # of bins
    columns: Any
    unrounded: Any  # 1 for MMCV's bins, 0 for torchvision's


@kernel(unit=["maps.channel_stride", "maps.x_stride"])
def roi_pool_kernel(
    out, argmax, maps, rois, count, sizes, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a block of one RoI's channels. A load takes `CELLS` neighbours from each of `BINS` bins in one map row."""
    INDEX: tl.constexpr = argmax.dtype.element_ty
    CELLS: tl.constexpr = 1 if CHANNELS_LAST else 4
    images, channels, height, width, rows, columns, unrounded = sizes
    # RoIs vary fastest, so that the programs in flight share a few channels' planes in the cache.
    roi = (tl.program_id(0) % count).to(tl.int64)
    channel = (tl.program_id(0) // count).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    image, x1, y1, x2, y2, valid, fill = load_roi(rois, roi, images, rounded(scale, DTYPE), DTYPE, unrounded)
    valid &= (unrounded == 0) | (tl.minimum(x2 - x1, y2 - y1) > 0)
    x_bins, y_bins = _bins(x1, x2, columns, unrounded), _bins(y1, y2, rows, unrounded)
    # Clamping spares a mask, but would hide from Triton that neighbouring channels are adjacent.
    plane = channel if CHANNELS_LAST else tl.minimum(channel, channels - 1)
    planes = maps.data + image * maps.image_stride + plane * maps.channel_stride

    first_column = 0
    while first_column < columns:
        column = first_column + tl.arange(0, BINS)[None, :, None]
        left, right = _cells_of_bin(x_bins, column, tl.where(valid, width, 0))
        right = tl.where(column < columns, right, left)
        widest = tl.max(right - left)
        row = tl.full((), 0, tl.int32)
        while row < rows:
            top, bottom = _cells_of_bin(y_bins, row, height)
            best = tl.full((CHANNELS, BINS, CELLS), float("-inf"), DTYPE)
            best_cell = tl.full((CHANNELS, BINS, CELLS), -1, INDEX)
            y = top
            while y < bottom:
                step = 0
                while step < widest:
                    x = left + step + tl.arange(0, CELLS)[None, None, :]
                    offset = y.to(tl.int64) * maps.y_stride + x.to(tl.int64) * maps.x_stride
                    inside = (x < right) & (channel < channels) if CHANNELS_LAST else x < right
                    value = tl.load(planes + offset, inside, other=float("-inf")).to(DTYPE)
                    best_cell = tl.where(value > best, y.to(INDEX) * width + x, best_cell)
                    best = tl.where(value > best, value, best)
                    step += CELLS
                y += 1

            # Of equal values the first in reading order wins.
            peak = tl.max(best, 2, keep_dims=True)
            cell = tl.min(tl.where(best == peak, best_cell, height.to(INDEX) * width), 2, keep_dims=True)
            peak = tl.where((right - left) * tl.minimum(bottom - top, 1) > 0, peak, fill)
            wanted = (channel < channels) & (column < columns)
            tl.store(out + ((roi * channels + channel) * rows + row) * columns + column, peak, wanted)
            tl.store(argmax + ((roi * rows + row) * columns + column) * channels + channel, cell, wanted)
            row += 1
        first_column += BINS


@kernel()
def roi_pool_plan_kernel(
    work, plan, rois, sizes, scale: tl.float64,
    DTYPE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PART_LOAD: tl.constexpr,
) -> None:  # fmt: skip
    group, arguments = tl.program_id(0), (plan.first_roi, rois, sizes, rounded(scale, DTYPE))
    corners = locate_tile(tiles_of_group(plan, group), sizes.height, sizes.width, HEIGHT, WIDTH)
    bins = sizes.rows.to(tl.float32) * sizes.columns
    write_plan(work, plan, group, corners, arguments, bins, _reach, HEIGHT, WIDTH, PART_LOAD, True)


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    first_roi, rois, sizes, factor = arguments
    unrounded = sizes.unrounded
    image, x1, y1, x2, y2, valid, _fill = load_roi(rois, first_roi + roi, sizes.images, factor, factor.dtype, unrounded)
    top, bottom = _cells_of(y1, y2, sizes.rows, sizes.height, unrounded)
    left, right = _cells_of(x1, x2, sizes.columns, sizes.width, unrounded)
    return tl.where(valid, image, -1), top, bottom, left, right


@kernel(threads=32, unit=["result.channel_stride", "result.x_stride"])
def roi_pool_backward_kernel(
    work, plan, result, grad, argmax, rois, sizes, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one tile's gradient over the bins that reach it, in their order. A thread holds the tile of its channels."""
    images, channels, height, width, rows, columns, unrounded = sizes
    job = take_job(work, plan)
    if job.tile < 0:
        return
    image, top, left = locate_tile(job.tile, height, width, HEIGHT, WIDTH)
    channel = job.block.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    y = top + tl.arange(0, HEIGHT)[:, None, None]
    step = tl.arange(0, WIDTH)[None, :, None]
    leftmost_cell = y.to(argmax.dtype.element_ty) * width + left
    cells_across = tl.minimum(width - left, WIDTH)  # past the edge, cell numbers are those of the next row
    factor = rounded(scale, DTYPE)
    planes = grad.data + channel * grad.channel_stride
    argmax += channel

    tile = result, image, channel, y, left + step, channel < channels, height, width
    total = tl.zeros((HEIGHT, WIDTH, CHANNELS), DTYPE)
    terms, earlier = 0, tl.zeros_like(total)  # unlike its peers, this kernel has registers for a second copy
    first_word = 0
    while first_word * 32 < plan.rois:
        hit, pending = take_first_hit(own_hits(work, plan, job, first_word))
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64) + plan.first_roi
            _image, x1, y1, x2, y2, _valid, _fill = load_roi(rois, roi, images, factor, DTYPE, unrounded)
            row, end_row = _bins_near(y1, y2, rows, top, top + HEIGHT, unrounded)
            first_column, end_column = _bins_near(x1, x2, columns, left, left + WIDTH, unrounded)
            hit, pending = take_first_hit(pending)
            while row < end_row:
                notes = argmax + ((roi * rows + row) * columns + first_column) * channels
                source = planes + (roi * grad.image_stride + row.to(tl.int64) * grad.y_stride)
                column = first_column
                while column < end_column:
                    place = tl.load(notes, channel < channels, other=-1) - leftmost_cell
                    in_row = (place >= 0) & (place < cells_across)
                    place = tl.max(tl.where(in_row, place, -1), 0, keep_dims=True)
                    # Each channel's upstream value is in a cache line of its own: only its tile fetches it.
                    upstream = tl.load(source + column.to(tl.int64) * grad.x_stride, place >= 0, other=0)
                    total = tl.where(place == step, total + tl.where(in_row, upstream.to(DTYPE), 0), total)
                    notes += channels
                    column += 1
                    terms += 1
                    if terms == BLOCK_TERMS:
                        earlier, total = add_compensated(earlier, 0.0, total)
                        terms = 0
                row += 1
        first_word += WORDS

    total, complete, _held = join_parts(work, plan, job, earlier + total, 0)
    if complete:
        store_tile(tile, total, ADD)


@triton.jit
def _bins(low, high, bins, unrounded) -> tuple[tl.tensor, ...]:
    """Where an axis's bins start, as a whole number and a rest, and their size.

    Unless `unrounded`, both of the RoI's edges round to cells that belong to it.
    """
    start = tl.where(unrounded != 0, 0, round_half_away(low))
    length = tl.where(unrounded != 0, high - low, tl.maximum(round_half_away(high) - start + 1, 1))
    return start, tl.where(unrounded != 0, low, 0), divide(length, bins.to(low.dtype))


@triton.jit
def _cells_of_bin(axis, index, size) -> tuple[tl.tensor, ...]:
    start, rest, bin_size = axis
    return cell_range(start, bin_size, index, size, rest)


@triton.jit
def _cells_of(low, high, bins, size, unrounded) -> tuple[tl.tensor, tl.tensor]:
    """The cells [first, end) of all of an axis's bins."""
    axis = _bins(low, high, bins, unrounded)
    return _cells_of_bin(axis, 0 * bins, size)[0], _cells_of_bin(axis, bins - 1, size)[1]


@triton.jit
def _bins_near(low, high, bins, first_cell, end_cell, unrounded) -> tuple[tl.tensor, ...]:
    """A range [first, end) that holds every bin that meets the cells [first_cell, end_cell), and seldom another."""
    start, rest, bin_size = _bins(low, high, bins, unrounded)
    start, bin_size = start + rest, tl.maximum(bin_size, 1e-30)
    limit = bins.to(low.dtype)
    slack = 1e-6 * tl.abs(start) + 1e-6 * bin_size * limit + 1e-6 * end_cell  # more than all rounding errors
    first = tl.floor((first_cell - start - slack) / bin_size)
    end = tl.ceil((end_cell - start + slack) / bin_size)
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)


def roi_pool(
    input: Tensor, boxes: Tensor, bins_y: int, bins_x: int, scale: float, *, unrounded: bool = False
) -> tuple[Tensor, Tensor]:
    out, argmax = empty_roi_pool_outputs(input, boxes, bins_y, bins_x)
    (images, channels, height, width), count = input.shape, boxes.shape[0]
    if count and channels:
        dtype, last = triton_dtype(input, boxes), is_channels_last(input)
        block, bins_at_once, threads = 32, 8, tuning().roi_pool_threads
        if last:  # a thread takes two words of channels, which share its address arithmetic
            block, threads = 128 * 32 // dtype.primitive_bitwidth, threads // 2
        roi_pool_kernel.launch(
            (count * cdiv(channels, block),), out, argmax, Maps(input, *input.stride()), Matrix(boxes, *boxes.stride()),
            count, Sizes(images, channels, height, width, bins_y, bins_x, int(unrounded)), scale,
            dtype, block, bins_at_once, last, threads=threads,
        )  # fmt: skip
    return out, argmax


def roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int], channels_last: bool, scale: float,
    *, unrounded: bool = False,
) -> Tensor:  # fmt: skip
    (images, channels, height, width), (count, _, rows, columns) = shape, grad.shape
    tiles = images * cdiv(height, TILE_HEIGHT) * cdiv(width, TILE_WIDTH)
    if not (tiles and count and channels):
        return empty_features(grad, shape, channels_last).zero_()
    dtype, settings = triton_dtype(grad, boxes), tuning()
    item_words, part_load = dtype.primitive_bitwidth // 32, settings.roi_pool_backward_part_load
    block = settings.roi_pool_backward_channels // item_words  # the sums must fit in registers
    sum_words = TILE_HEIGHT * TILE_WIDTH * block * item_words
    rounds = plan_rounds(count, tiles, cdiv(channels, block), sum_words, rows * columns, part_load, 0, True)
    rois, sizes = Matrix(boxes, *boxes.stride()), Sizes(images, channels, height, width, rows, columns, int(unrounded))
    result = empty_features(grad if len(rounds) == 1 else between_rounds(grad), shape, channels_last)
    work = grad.new_empty(rounds[0].words, dtype=torch.int32)
    for plan, _, grid in rounds:
        roi_pool_plan_kernel.launch(
            (plan.groups,), work, plan, rois, sizes, scale, dtype, TILE_HEIGHT, TILE_WIDTH, part_load
        )
        roi_pool_backward_kernel.launch(
            grid, work, plan, Maps(result, *result.stride()), Maps(grad, *grad.stride()), argmax.contiguous(), rois,
            sizes, scale, dtype, block, TILE_HEIGHT, TILE_WIDTH, plan.first_roi > 0,
        )  # fmt: skip
    return result if len(rounds) == 1 else result.to(grad.dtype)


unrounded_roi_pool = partial(roi_pool, unrounded=True)
unrounded_roi_pool_backward = partial(roi_pool_backward, unrounded=True)
