"""RoIAlign that takes the largest of a bin's samples, and notes which it was for backward."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Maps
from tritonops.kernels.roi._layout import load_cells
from tritonops.kernels.roi._span_gather import gather_map_gradient
from tritonops.kernels.roi._spans import (
    FILL,
    OFF_MAP,
    Sizes,
    entry_of,
    load_spans,
    own_block,
    place_bins,
    pooling_grid,
    position_of,
)
from tritonops.kernels.roi.outputs import empty_roi_align_max_outputs

# By `is_channels_last`: a program's channels, bins, samples of a bin side by side, and threads.
BLOCKS = {False: (16, 8, 4, 32), True: (128, 2, 1, 32)}


@kernel()
def roi_align_max_kernel(
    out, winners, maps, table, reach, sizes,
    CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = table.dtype.element_ty
    INDEX: tl.constexpr = winners.dtype.element_ty
    roi, channel, bin, planes = own_block(reach, maps, sizes, CHANNELS, BINS)
    bins = sizes.bins_y * sizes.bins_x
    entry = entry_of(table, roi, tl.minimum(bin, bins - 1), bins)
    rows, columns = load_spans(entry, bins)
    down, across = rows.samples.to(tl.int32), columns.samples.to(tl.int32)
    most_down, most_across = tl.max(down), tl.max(across)

    best = tl.full((CHANNELS, BINS, SAMPLES), float("-inf"), DTYPE)
    winner = tl.full((CHANNELS, BINS, SAMPLES), -1, INDEX)
    row = tl.full((), 0, tl.int32)
    while row < most_down:
        y, lower = _cell_and_fraction(rows, row, sizes.height)
        first_column = 0
        while first_column < most_across:
            column = first_column + tl.arange(0, SAMPLES)[None, None, :]
            x, right = _cell_and_fraction(columns, column, sizes.width)
            cell, counts = y * maps.y_stride + x * maps.x_stride, (row < down) & (column < across)
            above = _along_row(planes, cell, maps.x_stride, right, counts, CHANNELS_LAST)
            below = _along_row(planes, cell + maps.y_stride, maps.x_stride, right, counts & (lower > 0), CHANNELS_LAST)
            value = (1 - lower) * above + lower * below
            wins = counts & (value > best)
            best, winner = tl.where(wins, value, best), tl.where(wins, row.to(INDEX) * across + column, winner)
            first_column += SAMPLES
        row += 1

    peak = tl.max(best, 2, keep_dims=True)
    winner = tl.min(tl.where(best == peak, winner, down.to(INDEX) * across), 2, keep_dims=True)
    # A sample off the map is 0, and has no cell to pass a gradient to.
    off_map = tl.load(entry + OFF_MAP * bins)
    unread = (down == 0) | ((off_map > 0) & (peak < 0)) | ((off_map > 1) & (peak == 0))
    peak, winner = tl.where(unread, tl.load(entry + FILL * bins), peak), tl.where(unread, -1, winner)
    wanted = (channel < sizes.channels) & (bin < bins)
    tl.store(out + (roi * sizes.channels + channel) * bins + bin, peak, wanted)
    tl.store(winners + (roi * bins + bin) * sizes.channels + channel, winner, wanted)


@triton.jit
def _cell_and_fraction(span, sample, size) -> tuple[tl.tensor, tl.tensor]:
    position = position_of(span, sample.to(span.step.dtype), size)
    whole = tl.floor(position)
    return (span.origin + whole).to(tl.int32).to(tl.int64), position - whole


@triton.jit
def _along_row(planes, cell, x_stride, right, wanted, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    first = load_cells(planes, cell, wanted, right.dtype, CHANNELS_LAST)
    second = load_cells(planes, cell + x_stride, wanted & (right > 0), right.dtype, CHANNELS_LAST)
    return (1 - right) * first + right * second


def roi_align_max(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    out, winners = empty_roi_align_max_outputs(input, rois, bins_y, bins_x)
    if out.numel():
        sizes, last = Sizes(rois.shape[0], *input.shape, *out.shape[2:]), is_channels_last(input)
        table, reach = place_bins(input, rois, None, sizes, scale, 0.0, sampling_ratio, aligned)
        roi_align_max_kernel.launch(
            pooling_grid(sizes, *BLOCKS[last][:2]), out, winners, Maps(input, *input.stride()), table, reach, sizes,
            last, *BLOCKS[last][:3], threads=BLOCKS[last][3],
        )  # fmt: skip
    return out, winners


def roi_align_max_backward(
    grad: Tensor, rois: Tensor, winners: Tensor, shape: Sequence[int], channels_last: bool, scale: float,
    sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    if not (grad.numel() and all(shape)):
        return empty_features(grad, shape, channels_last).zero_()
    sizes = Sizes(rois.shape[0], shape[0], grad.shape[1], shape[2], shape[3], grad.shape[2], grad.shape[3])
    table, reach = place_bins(grad, rois, None, sizes, scale, 0.0, sampling_ratio, aligned)
    return gather_map_gradient(grad, winners, table, reach, shape, channels_last)
