"""Position-sensitive pooling and its offsets' gradient. `_ps_roi_taps` places the bins; the map's gradient is apart.

The output channels of one offset class share their bins' geometry, so a program computes it once for a block of them.
Without offsets there is one class. No kernel adds floats atomically.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.exact import add_compensated, pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._ps_roi_backward import ps_roi_backward
from tritonops.kernels.roi._ps_roi_taps import RULES, bins_of, dtype_of, load_bin, offsets_of, sizes_of, tap, tap_count
from tritonops.kernels.roi._tile_plan import BLOCK_TERMS

__all__ = ["ps_roi", "ps_roi_backward", "ps_roi_trans_backward"]

CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK = 8, 32, 4


@kernel(unit=["maps.x_stride"], all_registers=True)
def ps_roi_kernel(
    out, maps, count, rois, trans, sizes, scale: tl.float64, trans_std: tl.float64,
    RULE: tl.constexpr, DTYPE: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a block of one RoI's bins, for a block of one class's channels."""
    factor, std = pair_of_argument(scale, DTYPE), pair_of_argument(trans_std, DTYPE)
    _images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, _parts, _samples = sizes
    bin_blocks, program = tl.cdiv(rows * columns, BINS), tl.program_id(0)
    roi, program = (program % count).to(tl.int64), program // count
    number = program % bin_blocks * BINS + tl.arange(0, BINS)[None, :, None]
    offset_class = (program // bin_blocks % classes).to(tl.int64)
    member = program // bin_blocks // classes * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]

    row, column = tl.minimum(number // columns, rows - 1), number % columns
    image, y_axis, x_axis, fill, _y_reach, _x_reach = load_bin(
        roi, offset_class, row, column, rois, trans, sizes, factor, std, RULE
    )
    channel = offset_class * class_depth + member
    group = row * group_rows // rows * group_columns + column * group_columns // columns
    planes = maps.data + image * maps.image_stride
    planes += (channel * group_rows * group_columns + group) * maps.channel_stride
    wanted = (member < class_depth) & (number < rows * columns)
    mean = _weighted_sum(planes, wanted, maps, y_axis, x_axis, height, width, RULE, "", TAPS)
    tl.store(out + (roi * classes * class_depth + channel) * rows * columns + number, mean + fill, wanted)


@kernel(unit=["maps.x_stride"], all_registers=True)
def ps_roi_trans_backward_kernel(
    result, grad, maps, count, rois, trans, sizes, scale: tl.float64, trans_std: tl.float64,
    RULE: tl.constexpr, DTYPE: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients of a block of one RoI's and class's offsets, over the bins and channels that use each."""
    factor, std = pair_of_argument(scale, DTYPE), pair_of_argument(trans_std, DTYPE)
    _images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, parts, _samples = sizes
    roi, program = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count
    offset_class = (program % classes).to(tl.int64)
    part = program // classes * PARTS + tl.arange(0, PARTS)[None, :, None]
    first_row, own_rows = bins_of(part // parts, parts, rows)
    first_column, own_columns = bins_of(part % parts, parts, columns)
    most = tl.cdiv(rows, parts)  # bins along a side of a part

    x_total = tl.zeros((CHANNELS, PARTS, 1), DTYPE)
    y_total = tl.zeros((CHANNELS, PARTS, 1), DTYPE)
    x_lost, y_lost = tl.zeros_like(x_total), tl.zeros_like(y_total)
    step = 0
    while step < most * most:
        is_own = (part < parts * parts) & (step // most < own_rows) & (step % most < own_columns)
        row, column = tl.where(is_own, first_row + step // most, 0), tl.where(is_own, first_column + step % most, 0)
        image, y_axis, x_axis, _fill, y_reach, x_reach = load_bin(
            roi, offset_class, row, column, rois, trans, sizes, factor, std, RULE
        )
        group = row * group_rows // rows * group_columns + column * group_columns // columns
        source = roi * grad.image_stride + row.to(tl.int64) * grad.y_stride + column.to(tl.int64) * grad.x_stride
        first_member = 0
        while first_member < class_depth:
            member = first_member + tl.arange(0, CHANNELS)[:, None, None]
            channel, wanted = offset_class * class_depth + member, is_own & (member < class_depth)
            planes = (
                maps.data
                + image * maps.image_stride
                + (channel * group_rows * group_columns + group) * maps.channel_stride
            )
            upstream = tl.load(grad.data + source + channel * grad.channel_stride, wanted, other=0).to(DTYPE)
            x_slope = _weighted_sum(planes, wanted, maps, y_axis, x_axis, height, width, RULE, "x", TAPS)
            y_slope = _weighted_sum(planes, wanted, maps, y_axis, x_axis, height, width, RULE, "y", TAPS)
            # A bin that outputs NaN has no slope, and the NaN that comes back to it must stop here.
            x_total, x_lost = add_compensated(x_total, x_lost, tl.where(x_slope == 0, 0, upstream * x_slope * x_reach))
            y_total, y_lost = add_compensated(y_total, y_lost, tl.where(y_slope == 0, 0, upstream * y_slope * y_reach))
            first_member += CHANNELS
        step += 1

    result += (roi * classes + offset_class) * 2 * parts * parts + part
    tl.store(result, tl.sum(x_total, 0, keep_dims=True), part < parts * parts)
    tl.store(result + parts * parts, tl.sum(y_total, 0, keep_dims=True), part < parts * parts)


@triton.jit
def _weighted_sum(
    planes, wanted, maps, y_axis, x_axis, height, width,
    RULE: tl.constexpr, SLOPE: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The means of [channels, bins, 1], or their derivatives along the axis `SLOPE`.

    Every bin has a plane of its own, so only a bin's neighbouring taps can share a cache line. They load together.
    """
    DTYPE: tl.constexpr = x_axis[1].dtype
    y_taps, x_taps = tl.max(tap_count(y_axis, RULE)), tl.max(tap_count(x_axis, RULE))
    total = tl.zeros((planes.shape[0], planes.shape[1], TAPS), DTYPE)
    lost = tl.zeros_like(total)
    first_tap = 0
    while first_tap < x_taps:
        x, x_weight = tap(x_axis, first_tap + tl.arange(0, TAPS)[None, None, :], width, RULE, SLOPE == "x")
        number = tl.full((), 0, tl.int32)
        while number < y_taps:
            strip, stop = tl.zeros(total.shape, DTYPE), tl.minimum(number + BLOCK_TERMS, y_taps)
            while number < stop:
                y, y_weight = tap(y_axis, number, height, RULE, SLOPE == "y")
                offset = y.to(tl.int64) * maps.y_stride + x.to(tl.int64) * maps.x_stride
                values = tl.load(planes + offset, wanted & (y_weight != 0) & (x_weight != 0), other=0)
                strip += y_weight * values.to(DTYPE)
                number += 1
            total, lost = add_compensated(total, lost, x_weight * strip)
        first_tap += TAPS
    return tl.sum(total, 2, keep_dims=True)


def ps_roi(
    data: Tensor, rois: Tensor, trans: Tensor | None, rule: str, bins: Sequence[int], groups: Sequence[int],
    scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    count, sizes = rois.shape[0], sizes_of(data.shape, trans, bins, groups, sampling_ratio)
    out = data.new_empty(count, sizes.classes * sizes.class_depth, *bins)
    programs = count * cdiv(bins[0] * bins[1], BIN_BLOCK) * sizes.classes * cdiv(sizes.class_depth, CHANNEL_BLOCK)
    if programs:
        ps_roi_kernel.launch(
            (programs,), out, Maps(data, *data.stride()), count, Matrix(rois, *rois.stride()), offsets_of(trans), sizes,
            scale, trans_std, RULES[rule], dtype_of(data, rois, trans), CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK,
            threads=tuning().ps_roi_threads,
        )  # fmt: skip
    return out


def ps_roi_trans_backward(
    grad: Tensor, data: Tensor, rois: Tensor, trans: Tensor,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    count, sizes = rois.shape[0], sizes_of(data.shape, trans, bins, groups, sampling_ratio)
    result = trans.new_empty(*trans.shape)
    if programs := count * sizes.classes * cdiv(sizes.parts * sizes.parts, BIN_BLOCK):
        ps_roi_trans_backward_kernel.launch(
            (programs,), result, Maps(grad, *grad.stride()), Maps(data, *data.stride()), count,
            Matrix(rois, *rois.stride()), offsets_of(trans), sizes, scale, trans_std, RULES[rule],
            dtype_of(data, rois, trans), CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, threads=tuning().ps_roi_threads,
        )  # fmt: skip
    return result
