"""Deformable RoI pooling: RoIAlign whose bins each move by an offset.

A bin's weights are separable and the same for all channels, so it reads each of its cells once, however many samples
share it. The offsets' gradient is the same walk with the weights' slopes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Maps
from tritonops.kernels.roi._layout import load_cells
from tritonops.kernels.roi._span_gather import gather_map_gradient
from tritonops.kernels.roi._spans import (
    FILL,
    GAINS,
    SHARE,
    Sizes,
    cells_of,
    entry_of,
    load_spans,
    own_block,
    place_bins,
    pooling_grid,
    samples_near_a_cell,
    weights_at,
)

# By `is_channels_last`: a program's channels, bins, cells of a bin side by side, and threads.
BLOCKS = {False: (64, 8, 4, 128), True: (128, 4, 1, 32)}


@kernel()
def deform_roi_pool_kernel(
    out, grad, maps, table, reach, sizes,
    CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, CELLS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the means or, given `grad`, this block's part of the offsets' gradient: [K, blocks, 2, bins]."""
    DTYPE: tl.constexpr = table.dtype.element_ty
    roi, channel, bin, planes = own_block(reach, maps, sizes, CHANNELS, BINS)
    bins = sizes.bins_y * sizes.bins_x
    entry = entry_of(table, roi, tl.minimum(bin, bins - 1), bins)
    rows, columns = load_spans(entry, bins)
    top, bottom = cells_of(rows, sizes.height)
    left, right = cells_of(columns, sizes.width)
    tallest, widest = tl.max(bottom - top), tl.max(right - left)
    near_y, near_x = tl.max(samples_near_a_cell(rows)), tl.max(samples_near_a_cell(columns))

    zeros = tl.zeros((CHANNELS, BINS, CELLS), DTYPE)
    total, total_y = zeros, zeros  # with `grad`, the slopes in x and in y
    first_column = 0
    while first_column < widest:
        x = left + first_column + tl.arange(0, CELLS)[None, None, :]
        across, across_slope = weights_at(columns, x, near_x, sizes.width)
        reads_column = across > 0 if grad is None else (across > 0) | (across_slope != 0)
        sums, slopes = zeros, zeros
        row = 0
        while row < tallest:
            down, down_slope = weights_at(rows, top + row, near_y, sizes.height)
            reads = reads_column & (down > 0 if grad is None else (down > 0) | (down_slope != 0))
            cell = (top + row).to(tl.int64) * maps.y_stride + x.to(tl.int64) * maps.x_stride
            values = load_cells(planes, cell, reads, DTYPE, CHANNELS_LAST)
            if grad is None:
                sums = tl.fma(values, down, sums)
            else:
                sums, slopes = _add_weighted(sums, values, down), _add_weighted(slopes, values, down_slope)
            row += 1
        if grad is None:
            total = tl.fma(sums, across, total)
        else:
            total, total_y = _add_weighted(total, sums, across_slope), _add_weighted(total_y, slopes, across)
        first_column += CELLS

    wanted = (channel < sizes.channels) & (bin < bins)
    if grad is None:
        means = tl.sum(total, 2, keep_dims=True) * tl.load(entry + SHARE * bins) + tl.load(entry + FILL * bins)
        tl.store(out + (roi * sizes.channels + channel) * bins + bin, means, wanted)
    else:
        at = grad.data + roi * grad.image_stride + (bin // sizes.bins_x).to(tl.int64) * grad.y_stride
        at += (bin % sizes.bins_x).to(tl.int64) * grad.x_stride
        upstream = tl.load(at + channel * grad.channel_stride, wanted & (rows.samples > 0), 0).to(DTYPE)
        block = tl.program_id(0) // tl.cdiv(bins, BINS) // sizes.rois
        out += (roi * tl.cdiv(sizes.channels, CHANNELS) + block) * 2 * bins + bin
        totals = total, total_y
        for axis in tl.static_range(2):
            slope = tl.sum(tl.where(wanted, tl.sum(totals[axis], 2, keep_dims=True) * upstream, 0), 0, keep_dims=True)
            tl.store(out + axis * bins, slope * tl.load(entry + (GAINS + axis) * bins), bin < bins)


@triton.jit
def _add_weighted(total, values, weight) -> tl.tensor:
    """A cell that is read for one slope may have no part in the other, even if it isn't finite."""
    return tl.where(weight != 0, tl.fma(values, weight, total), total)


def _walk(out: Tensor, grad: Maps | None, input: Tensor, table: Tensor, reach: Tensor, sizes: Sizes) -> None:
    last = is_channels_last(input)
    deform_roi_pool_kernel.launch(
        pooling_grid(sizes, *BLOCKS[last][:2]), out, grad, Maps(input, *input.stride()), table, reach, sizes,
        last, *BLOCKS[last][:3], threads=BLOCKS[last][3],
    )  # fmt: skip


def deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float
) -> Tensor:
    out = input.new_empty(rois.shape[0], input.shape[1], *offset.shape[2:])
    if out.numel():
        sizes = Sizes(rois.shape[0], *input.shape, *offset.shape[2:])
        _walk(out, None, input, *place_bins(input, rois, offset, sizes, scale, gamma, sampling_ratio, True), sizes)
    return out


def deform_roi_pool_backward(
    grad: Tensor, input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    last = is_channels_last(input)
    input_grad, offset_grad = input.new_empty(0), offset.new_empty(0)
    if not (grad.numel() and input.numel()):
        return (
            empty_features(input, input.shape, last).zero_() if wanted[0] else input_grad,
            offset.new_zeros(offset.shape) if wanted[1] else offset_grad,
        )
    sizes = Sizes(rois.shape[0], *input.shape, *offset.shape[2:])
    table, reach = place_bins(input, rois, offset, sizes, scale, gamma, sampling_ratio, True)
    if wanted[0]:
        input_grad = gather_map_gradient(grad, None, table, reach, input.shape, last)
    if wanted[1]:
        parts = table.new_empty(sizes.rois, cdiv(sizes.channels, BLOCKS[last][0]), *offset.shape[1:])
        _walk(parts, Maps(grad, *grad.stride()), input, table, reach, sizes)
        offset_grad = torch.sum(parts, 1, dtype=parts.dtype).to(offset.dtype)
    return input_grad, offset_grad
