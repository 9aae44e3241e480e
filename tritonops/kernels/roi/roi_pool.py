"""RoI max pooling. Forward notes the cell of each maximum; backward owns tiles of the map and gathers from the notes.

The notes, `argmax`, are [K, rows, columns, C], so that backward reads those of neighbouring channels together.
`unrounded` is 1 for MMCV's bins, and 0 for torchvision's.
"""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops.kernels.common.arithmetic import cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._bin_gather import (
    HEIGHT,
    PLAN_THREADS,
    WIDTH,
    Gather,
    Sizes,
    cells_of_tile,
    gather_tile,
    plan_or_copy,
)
from tritonops.kernels.roi._bin_walk import integer_of_lane
from tritonops.kernels.roi._bins import cell_range, round_half_away
from tritonops.kernels.roi._rois import load_roi
from tritonops.kernels.roi.outputs import empty_roi_pool_outputs


@kernel(unit=["maps.channel_stride", "maps.x_stride"])
def roi_pool_kernel(
    out, argmax, maps, rois, count, sizes, unrounded, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a block of one RoI's channels. A load takes `CELLS` neighbours from each of `BINS` bins in one map row."""
    INDEX: tl.constexpr = argmax.dtype.element_ty
    CELLS: tl.constexpr = 1 if CHANNELS_LAST else 4
    images, channels, height, width, rows, columns = sizes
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


@kernel(threads=PLAN_THREADS)
def roi_pool_plan_kernel(
    work, plan, copy, grad, rois, sizes, unrounded, scale: tl.float64, DTYPE: tl.constexpr, PART_LOAD: tl.constexpr
) -> None:
    arguments = plan.first_roi, rois, sizes, unrounded, rounded(scale, DTYPE)
    plan_or_copy(work, plan, copy, grad, sizes, tl.program_id(0), arguments, _reach, PART_LOAD)


@triton.jit
def _load_in_round(roi, arguments) -> tuple[tl.tensor, ...]:
    first_roi, rois, sizes, unrounded, factor = arguments
    return load_roi(rois, first_roi + roi.to(tl.int64), sizes.images, factor, factor.dtype, unrounded)


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    _first_roi, _rois, sizes, unrounded, _factor = arguments
    image, x1, y1, x2, y2, valid, _fill = _load_in_round(roi, arguments)
    top, bottom = _cells_of(y1, y2, sizes.rows, sizes.height, unrounded)
    left, right = _cells_of(x1, x2, sizes.columns, sizes.width, unrounded)
    return tl.where(valid, image, -1), top, bottom, left, right


@kernel(threads=32, unit=["result.channel_stride", "result.x_stride"])
def roi_pool_backward_kernel(
    work, plan, copy, result, argmax, rois, sizes, unrounded, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    arguments = plan.first_roi, rois, sizes, unrounded, rounded(scale, DTYPE)
    gather_tile(work, plan, copy, result, argmax, sizes, arguments, _window, _note, _spread, DTYPE, CHANNELS, ADD)


@triton.jit
def _window(roi, walk) -> tuple[tl.tensor, ...]:
    _first_roi, _rois, sizes, unrounded, _factor = walk.own
    _image, x1, y1, x2, y2, _valid, _fill = _load_in_round(roi, walk.own)
    rows = _bins_near(y1, y2, sizes.rows, walk.top, walk.top + HEIGHT, unrounded)
    return rows + _bins_near(x1, x2, sizes.columns, walk.left, walk.left + WIDTH, unrounded)


@triton.jit
def _note(bins, walk) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each patch of the tile that a bin covers. A patch is half a row."""
    _first_roi, _rois, sizes, unrounded, _factor = walk.own
    _image, x1, y1, x2, y2, _valid, _fill = _load_in_round(bins[0], walk.own)
    top, bottom = _cells_of_bin(_bins(y1, y2, sizes.rows, unrounded), bins[1], sizes.height)
    left, right = _cells_of_bin(_bins(x1, x2, sizes.columns, unrounded), bins[2], sizes.width)
    patches = tl.zeros_like(top)
    for patch in tl.static_range(2 * HEIGHT):
        y, x = walk.top + patch // 2, walk.left + patch % 2 * (WIDTH // 2)
        patches |= tl.where((top <= y) & (y < bottom) & (left < x + WIDTH // 2) & (x < right), 1 << patch, 0)
    return patches != 0, patches


@triton.jit
def _spread(total, notes, lane, fetched, walk) -> tl.tensor:
    """Past the map's edge, the cells' numbers are those of the next row. Their sums are never stored."""
    upstream, argmax = fetched
    y, x = cells_of_tile(walk)
    patches = integer_of_lane(notes, lane)
    cell = y.to(argmax.dtype) * walk.sizes.width + x
    own_patch = 2 * tl.arange(0, HEIGHT)[:, None, None] + tl.arange(0, WIDTH)[None, :, None] // (WIDTH // 2)
    for patch in tl.static_range(2 * HEIGHT):
        if patches & (1 << patch) != 0:  # a thread holds every cell, so the others' code folds away
            total = tl.where((own_patch == patch) & (argmax == cell), total + upstream.to(total.dtype), total)
    return total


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
            count, Sizes(images, channels, height, width, bins_y, bins_x), int(unrounded), scale,
            dtype, block, bins_at_once, last, threads=threads,
        )  # fmt: skip
    return out, argmax


def roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int], channels_last: bool, scale: float,
    *, unrounded: bool = False,
) -> Tensor:  # fmt: skip
    if not (grad.numel() and all(shape)):
        return empty_features(grad, shape, channels_last).zero_()
    dtype, settings = triton_dtype(grad, boxes), tuning()
    part_load = settings.roi_pool_backward_part_load
    gather = Gather(grad, shape, channels_last, dtype, settings.roi_pool_backward_channels, part_load)
    pooling = Matrix(boxes, *boxes.stride()), gather.sizes, int(unrounded), scale, dtype
    for common, programs, grid, add in gather.rounds():
        roi_pool_plan_kernel.launch((programs,), *common, gather.grad, *pooling, part_load)
        roi_pool_backward_kernel.launch(
            grid, *common, gather.maps(), argmax.contiguous(), *pooling, gather.channels, add
        )
    return gather.result()


unrounded_roi_pool = partial(roi_pool, unrounded=True)
unrounded_roi_pool_backward = partial(roi_pool_backward, unrounded=True)
