"""RoI max pooling. Forward notes the cell of each maximum; backward owns tiles of the map and gathers from the notes.

The notes, `argmax`, are [K, rows, columns, C], so that backward reads those of neighbouring channels together.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._bins import any_in_image, cell_range, round_half_away
from tritonops.kernels._math import cdiv, divide, rounded, triton_dtype
from tritonops.kernels._rois import load_roi
from tritonops.ops._rois import empty_features, is_channels_last
from tritonops.ops.roi_pool import empty_outputs

TILE_HEIGHT, TILE_WIDTH = 2, 8  # a row of float32 fills a memory sector

_SIZES = ["count", "images", "channels", "height", "width", "rows", "columns", "roi_stride", "coordinate_stride"]
_MAP_STRIDES = ["image_stride", "y_stride"]
_MAYBE_UNIT_STRIDES = ["channel_stride", "x_stride"]


@triton.jit(
    do_not_specialize=[*_SIZES, *_MAP_STRIDES],
    do_not_specialize_on_alignment=["features", "rois", *_MAYBE_UNIT_STRIDES],
)
def roi_pool_kernel(
    features, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride, out, argmax,
    count, images, channels, height, width, rows, columns, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, CELLS: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a block of one RoI's channels. A load takes `CELLS` neighbours from each of `BINS` bins in one map row."""
    INDEX: tl.constexpr = argmax.dtype.element_ty
    # RoIs vary fastest, so that the programs in flight share a few channels' planes in the cache.
    roi = (tl.program_id(0) % count).to(tl.int64)
    channel = (tl.program_id(0) // count).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    factor = rounded(scale, DTYPE)
    image, x1, y1, x2, y2, valid, fill = load_roi(rois + roi * roi_stride, coordinate_stride, images, factor, DTYPE)
    x_start, bin_width = _bins(x1, x2, columns)
    y_start, bin_height = _bins(y1, y2, rows)
    features += image * image_stride + tl.minimum(channel, channels - 1) * channel_stride

    first_column = 0
    while first_column < columns:
        column = first_column + tl.arange(0, BINS)[None, :, None]
        left, right = cell_range(x_start, bin_width, column, tl.where(valid, width, 0))
        right = tl.where(column < columns, right, left)
        widest = tl.max(right - left)
        row = tl.full((), 0, tl.int32)
        while row < rows:
            top, bottom = cell_range(y_start, bin_height, row, height)
            best = tl.full((CHANNELS, BINS, CELLS), float("-inf"), DTYPE)
            best_cell = tl.full((CHANNELS, BINS, CELLS), -1, INDEX)
            y = top
            while y < bottom:
                step = 0
                while step < widest:
                    x = left + step + tl.arange(0, CELLS)[None, None, :]
                    offset = y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride
                    value = tl.load(features + offset, x < right, other=float("-inf")).to(DTYPE)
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


@triton.jit(
    do_not_specialize=[
        *_SIZES, *_MAP_STRIDES, "grad_roi_stride", "grad_channel_stride", "grad_row_stride", "grad_column_stride"
    ],
    do_not_specialize_on_alignment=["grad", "rois", "argmax", *_MAYBE_UNIT_STRIDES],
)  # fmt: skip
def roi_pool_backward_kernel(
    grad, grad_roi_stride, grad_channel_stride, grad_row_stride, grad_column_stride,
    result, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride, argmax,
    count, images, channels, height, width, rows, columns, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROIS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one tile's gradient over the bins that reach it, in their order. A thread holds the tile of its channels."""
    across, down = tl.cdiv(width, WIDTH), tl.cdiv(height, HEIGHT)
    program = tl.program_id(0)
    left, top = program % across * WIDTH, program // across % down * HEIGHT
    image = (program // across // down % images).to(tl.int64)
    channel = (program // across // down // images).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    y = top + tl.arange(0, HEIGHT)[:, None, None]
    step = tl.arange(0, WIDTH)[None, :, None]
    leftmost_cell = y.to(argmax.dtype.element_ty) * width + left
    cells_across = tl.minimum(width - left, WIDTH)  # past the edge, cell numbers are those of the next row
    factor = rounded(scale, DTYPE)
    grad += channel * grad_channel_stride
    argmax += channel

    total = tl.zeros((HEIGHT, WIDTH, CHANNELS), DTYPE)
    lane = tl.arange(0, ROIS)
    first_roi = tl.full((), 0, tl.int64)
    while first_roi < count:
        block = rois + tl.minimum(first_roi + lane, count - 1) * roi_stride
        if any_in_image(block, image, DTYPE):
            owner, x1, y1, x2, y2, valid, _fill = load_roi(block, coordinate_stride, images, factor, DTYPE)
            first_rows, end_rows = _bins_near(y1, y2, rows, top, top + HEIGHT)
            first_columns, end_columns = _bins_near(x1, x2, columns, left, left + WIDTH)
            reaches = valid & (owner == image) & (first_rows < end_rows) & (first_columns < end_columns)
            pending = tl.where(reaches & (first_roi + lane < count), lane, ROIS)
            hit = tl.min(pending)
            while hit < ROIS:
                roi = first_roi + hit
                row, end_row = tl.sum(tl.where(lane == hit, first_rows, 0)), tl.sum(tl.where(lane == hit, end_rows, 0))
                first_column = tl.sum(tl.where(lane == hit, first_columns, 0))
                end_column = tl.sum(tl.where(lane == hit, end_columns, 0))
                while row < end_row:
                    notes = argmax + ((roi * rows + row) * columns + first_column) * channels
                    source = grad + (roi * grad_roi_stride + row.to(tl.int64) * grad_row_stride)
                    column = first_column
                    while column < end_column:
                        place = tl.load(notes, channel < channels, other=-1) - leftmost_cell
                        in_row = (place >= 0) & (place < cells_across)
                        place = tl.max(tl.where(in_row, place, -1), 0, keep_dims=True)
                        # Each channel's upstream value is in a cache line of its own: only its tile fetches it.
                        upstream = tl.load(source + column.to(tl.int64) * grad_column_stride, place >= 0, other=0)
                        total = tl.where(place == step, total + tl.where(in_row, upstream.to(DTYPE), 0), total)
                        notes += channels
                        column += 1
                    row += 1
                pending = tl.where(lane == hit, ROIS, pending)
                hit = tl.min(pending)
        first_roi += ROIS

    x = left + step
    result += image * image_stride + channel * channel_stride + y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride
    tl.store(result, total, (y < height) & (x < width) & (channel < channels))


@triton.jit
def _bins(low, high, bins) -> tuple[tl.tensor, ...]:
    """Where an axis's bins start, and their size. Both of the RoI's edges round to cells that belong to it."""
    start = round_half_away(low)
    return start, divide(tl.maximum(round_half_away(high) - start + 1, 1), bins.to(low.dtype))


@triton.jit
def _bins_near(low, high, bins, first_cell, end_cell) -> tuple[tl.tensor, ...]:
    """A range [first, end) that holds every bin that meets the cells [first_cell, end_cell), and seldom another."""
    start, bin_size = _bins(low, high, bins)
    limit = bins.to(low.dtype)
    slack = 1e-6 * tl.abs(start) + 1e-6 * bin_size * limit + 1e-6 * end_cell  # more than all rounding errors
    first = tl.floor((first_cell - start - slack) / bin_size)
    end = tl.ceil((end_cell - start + slack) / bin_size)
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)


def roi_pool(input: Tensor, boxes: Tensor, rows: int, columns: int, scale: float) -> tuple[Tensor, Tensor]:
    out, argmax = empty_outputs(input, boxes, rows, columns)
    if out.numel():
        count, channels = out.shape[:2]
        block, cells = (128, 1) if is_channels_last(input) else (32, 4)
        roi_pool_kernel[(count * cdiv(channels, block),)](
            input, *input.stride(), boxes, *boxes.stride(), out, argmax, count, *input.shape, rows, columns, scale,
            triton_dtype(input, boxes), block, 8, cells, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
    return out, argmax


def roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int], channels_last: bool, scale: float
) -> Tensor:
    result = empty_features(grad, shape, channels_last)
    if result.numel():
        images, channels, height, width = shape
        dtype = triton_dtype(grad, boxes)
        block = 128 if dtype == tl.float32 else 64  # the sums must fit in registers
        tiles = cdiv(height, TILE_HEIGHT) * cdiv(width, TILE_WIDTH)
        roi_pool_backward_kernel[(tiles * images * cdiv(channels, block),)](
            grad, *grad.stride(), result, *result.stride(), boxes, *boxes.stride(), argmax.contiguous(),
            len(boxes), *shape, *grad.shape[2:], scale,
            dtype, block, TILE_HEIGHT, TILE_WIDTH, 32, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return result
