"""Position-sensitive pooling and its gradients. Where a bin lies is in `_taps`; this module tiles the work.

The output channels of one offset class share their bins' geometry, so a program computes it once for a block of them.
Without offsets there is one class. No kernel uses atomics.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._bins import any_in_image
from tritonops.kernels._math import cdiv, rounded, triton_dtype
from tritonops.kernels._taps import cell_weights, load_bin, may_reach, tap, tap_count
from tritonops.ops._rois import empty_features

CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, CANDIDATE_BLOCK = 8, 32, 4, 32

_NUMBERS = [
    "image_stride", "channel_stride", "y_stride", "roi_stride", "coordinate_stride",
    "trans_roi_stride", "trans_channel_stride", "trans_row_stride", "trans_column_stride",
    "count", "images", "height", "width", "rows", "columns", "group_rows", "group_columns",
    "classes", "class_depth", "parts", "samples",
]  # fmt: skip
_GRAD_STRIDES = ["grad_roi_stride", "grad_channel_stride", "grad_row_stride", "grad_column_stride"]
_ANY_ALIGNMENT = ["data", "x_stride", "rois", "trans"]


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def ps_roi_kernel(
    out, data, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride,
    trans, trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride,
    count, images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, parts, samples,
    scale: tl.float64, trans_std: tl.float64, RULE: tl.constexpr, DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr, BINS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a block of one RoI's bins, for a block of one class's channels."""
    trans_strides = trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride
    factor, std = rounded(scale, DTYPE), rounded(trans_std, DTYPE)
    sizes = images, height, width, rows, columns
    bin_blocks, program = tl.cdiv(rows * columns, BINS), tl.program_id(0)
    roi, program = (program % count).to(tl.int64), program // count
    number = program % bin_blocks * BINS + tl.arange(0, BINS)[None, :, None]
    offset_class = (program // bin_blocks % classes).to(tl.int64)
    member = program // bin_blocks // classes * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]

    row, column = tl.minimum(number // columns, rows - 1), number % columns
    image, y_axis, x_axis, fill, _y_reach, _x_reach = load_bin(
        roi, offset_class, row, column, rois, roi_stride, coordinate_stride, trans, trans_strides, parts, sizes,
        factor, samples, std, RULE, DTYPE,
    )  # fmt: skip
    channel = offset_class * class_depth + member
    group = row * group_rows // rows * group_columns + column * group_columns // columns
    planes = data + image * image_stride + (channel * group_rows * group_columns + group) * channel_stride
    wanted = (member < class_depth) & (number < rows * columns)
    mean = _weighted_sum(planes, wanted, y_stride, x_stride, y_axis, x_axis, height, width, RULE, "", TAPS)
    tl.store(out + (roi * classes * class_depth + channel) * rows * columns + number, mean + fill, wanted)


@triton.jit(do_not_specialize=_NUMBERS + _GRAD_STRIDES, do_not_specialize_on_alignment=[*_ANY_ALIGNMENT, "grad"])
def ps_roi_backward_kernel(
    grad, grad_roi_stride, grad_channel_stride, grad_row_stride, grad_column_stride,
    data, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride,
    trans, trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride,
    count, images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, parts, samples,
    scale: tl.float64, trans_std: tl.float64, RULE: tl.constexpr, DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CANDIDATES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient to `data`: one tile of one group, summed over that group's bins in their order."""
    trans_strides = trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride
    factor, std = rounded(scale, DTYPE), rounded(trans_std, DTYPE)
    sizes = images, height, width, rows, columns
    across, down, program = tl.cdiv(width, WIDTH), tl.cdiv(height, HEIGHT), tl.program_id(0)
    left, program = program % across * WIDTH, program // across
    top, program = program % down * HEIGHT, program // down
    group, program = program % (group_rows * group_columns), program // (group_rows * group_columns)
    image, program = (program % images).to(tl.int64), program // images
    offset_class = (program % classes).to(tl.int64)
    member = program // classes * CHANNELS + tl.arange(0, CHANNELS)
    channel = offset_class * class_depth + member
    y, x = top + tl.arange(0, HEIGHT)[None, :, None], left + tl.arange(0, WIDTH)[None, None, :]
    first_row, own_rows = _bins_of(group // group_columns, group_rows, rows)
    first_column, own_columns = _bins_of(group % group_columns, group_columns, columns)
    own_bins = own_rows * own_columns
    grad += channel * grad_channel_stride

    # A candidate is one of the group's bins in one RoI. A block of them starts at bin `first_bin` of `first_roi`.
    total = tl.zeros((CHANNELS, HEIGHT, WIDTH), DTYPE)
    lane = tl.arange(0, CANDIDATES)
    first_roi, first_bin = tl.where(own_bins > 0, 0, count).to(tl.int64), tl.full((), 0, tl.int32)
    while first_roi < count:
        candidates, numbers = first_roi + (first_bin + lane) // own_bins, (first_bin + lane) % own_bins
        real = tl.minimum(candidates, count - 1)
        if any_in_image(rois + real * roi_stride, image, DTYPE):
            owners, y_axes, x_axes, _fills, _y_reaches, _x_reaches = load_bin(
                real, offset_class, first_row + numbers // own_columns, first_column + numbers % own_columns,
                rois, roi_stride, coordinate_stride, trans, trans_strides, parts, sizes,
                factor, samples, std, RULE, DTYPE,
            )  # fmt: skip
            reaches = may_reach(y_axes, top, top + HEIGHT, RULE) & may_reach(x_axes, left, left + WIDTH, RULE)
            pending = tl.where(reaches & (owners == image) & (candidates < count), lane, CANDIDATES)
            hit = tl.min(pending)
            while hit < CANDIDATES:
                roi, number = first_roi + (first_bin + hit) // own_bins, (first_bin + hit) % own_bins
                row, column = first_row + number // own_columns, first_column + number % own_columns
                source = row.to(tl.int64) * grad_row_stride + column.to(tl.int64) * grad_column_stride
                upstream = tl.load(grad + (roi * grad_roi_stride + source), member < class_depth, other=0).to(DTYPE)
                _image, y_axis, x_axis, _fill, _y_reach, _x_reach = load_bin(
                    roi, offset_class, row, column, rois, roi_stride, coordinate_stride, trans, trans_strides, parts,
                    sizes, factor, samples, std, RULE, DTYPE,
                )  # fmt: skip
                weight = cell_weights(y_axis, y, height, RULE) * cell_weights(x_axis, x, width, RULE)
                total = tl.where(weight > 0, total + upstream[:, None, None] * weight, total)
                pending = tl.where(lane == hit, CANDIDATES, pending)
                hit = tl.min(pending)
        first_roi += (first_bin + CANDIDATES) // own_bins
        first_bin = (first_bin + CANDIDATES) % own_bins

    data += image * image_stride + (channel[:, None, None] * group_rows * group_columns + group) * channel_stride
    wanted = (member[:, None, None] < class_depth) & (y < height) & (x < width)
    tl.store(data + y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride, total, wanted)


@triton.jit(do_not_specialize=_NUMBERS + _GRAD_STRIDES, do_not_specialize_on_alignment=[*_ANY_ALIGNMENT, "grad"])
def ps_roi_trans_backward_kernel(
    result, grad, grad_roi_stride, grad_channel_stride, grad_row_stride, grad_column_stride,
    data, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride,
    trans, trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride,
    count, images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, parts, samples,
    scale: tl.float64, trans_std: tl.float64, RULE: tl.constexpr, DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr, PARTS: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients of a block of one RoI's and class's offsets, over the bins and channels that use each."""
    trans_strides = trans_roi_stride, trans_channel_stride, trans_row_stride, trans_column_stride
    factor, std = rounded(scale, DTYPE), rounded(trans_std, DTYPE)
    sizes = images, height, width, rows, columns
    roi, program = (tl.program_id(0) % count).to(tl.int64), tl.program_id(0) // count
    offset_class = (program % classes).to(tl.int64)
    part = program // classes * PARTS + tl.arange(0, PARTS)[None, :, None]
    first_row, own_rows = _bins_of(part // parts, parts, rows)
    first_column, own_columns = _bins_of(part % parts, parts, columns)
    most = tl.cdiv(rows, parts)  # bins along a side of a part

    x_total = tl.zeros((CHANNELS, PARTS, 1), DTYPE)
    y_total = tl.zeros((CHANNELS, PARTS, 1), DTYPE)
    step = 0
    while step < most * most:
        is_own = (part < parts * parts) & (step // most < own_rows) & (step % most < own_columns)
        row, column = tl.where(is_own, first_row + step // most, 0), tl.where(is_own, first_column + step % most, 0)
        image, y_axis, x_axis, _fill, y_reach, x_reach = load_bin(
            roi, offset_class, row, column, rois, roi_stride, coordinate_stride, trans, trans_strides, parts, sizes,
            factor, samples, std, RULE, DTYPE,
        )  # fmt: skip
        group = row * group_rows // rows * group_columns + column * group_columns // columns
        source = roi * grad_roi_stride + row.to(tl.int64) * grad_row_stride + column.to(tl.int64) * grad_column_stride
        first_member = 0
        while first_member < class_depth:
            member = first_member + tl.arange(0, CHANNELS)[:, None, None]
            channel, wanted = offset_class * class_depth + member, is_own & (member < class_depth)
            planes = data + image * image_stride + (channel * group_rows * group_columns + group) * channel_stride
            upstream = tl.load(grad + source + channel * grad_channel_stride, wanted, other=0).to(DTYPE)
            x_slope = _weighted_sum(planes, wanted, y_stride, x_stride, y_axis, x_axis, height, width, RULE, "x", TAPS)
            y_slope = _weighted_sum(planes, wanted, y_stride, x_stride, y_axis, x_axis, height, width, RULE, "y", TAPS)
            # A bin that outputs NaN has no slope, and the NaN that comes back to it must stop here.
            x_total += tl.where(x_slope == 0, 0, upstream * x_slope * x_reach)
            y_total += tl.where(y_slope == 0, 0, upstream * y_slope * y_reach)
            first_member += CHANNELS
        step += 1

    result += (roi * classes + offset_class) * 2 * parts * parts + part
    tl.store(result, tl.sum(x_total, 0, keep_dims=True), part < parts * parts)
    tl.store(result + parts * parts, tl.sum(y_total, 0, keep_dims=True), part < parts * parts)


@triton.jit
def _bins_of(section, sections, bins) -> tuple[tl.tensor, ...]:
    """The first, and the number, of the bins i with `i * sections // bins == section`."""
    first = (section * bins + sections - 1) // sections
    return first, ((section + 1) * bins + sections - 1) // sections - first


@triton.jit
def _weighted_sum(
    planes, wanted, y_stride, x_stride, y_axis, x_axis, height, width,
    RULE: tl.constexpr, SLOPE: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The means of [channels, bins, 1], or their derivatives along the axis `SLOPE`.

    Every bin has a plane of its own, so only a bin's neighbouring taps can share a cache line. They load together.
    """
    DTYPE: tl.constexpr = x_axis[1].dtype
    y_taps, x_taps = tl.max(tap_count(y_axis, RULE)), tl.max(tap_count(x_axis, RULE))
    total = tl.zeros((planes.shape[0], planes.shape[1], TAPS), DTYPE)
    first_tap = 0
    while first_tap < x_taps:
        x, x_weight = tap(x_axis, first_tap + tl.arange(0, TAPS)[None, None, :], width, RULE, SLOPE == "x")
        strip = tl.zeros(total.shape, DTYPE)
        number = tl.full((), 0, tl.int32)
        while number < y_taps:
            y, y_weight = tap(y_axis, number, height, RULE, SLOPE == "y")
            offset = y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride
            strip += y_weight * tl.load(planes + offset, wanted & (y_weight != 0) & (x_weight != 0), other=0).to(DTYPE)
            number += 1
        total += x_weight * strip
        first_tap += TAPS
    return tl.sum(total, 2, keep_dims=True)


def ps_roi(
    data: Tensor, rois: Tensor, trans: Tensor | None, rule: str, bins: Sequence[int], groups: Sequence[int],
    scale: float, samples: int, trans_std: float,
) -> Tensor:  # fmt: skip
    out = data.new_empty(len(rois), data.shape[1] // (groups[0] * groups[1]), *bins)
    if out.numel():
        programs = len(rois) * cdiv(bins[0] * bins[1], BIN_BLOCK) * _channel_blocks(out, trans, CHANNEL_BLOCK)
        ps_roi_kernel[(programs,)](
            out, *_geometry(data, rois, trans, rule, bins, groups, scale, samples, trans_std),
            CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
    return out


def ps_roi_backward(
    grad: Tensor, rois: Tensor, trans: Tensor | None, shape: Sequence[int], channels_last: bool,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, samples: int, trans_std: float,
) -> Tensor:  # fmt: skip
    result = empty_features(grad, shape, channels_last)
    if result.numel():
        # Finding a tile's bins costs more than adding them, so a program takes all the channels that it can.
        block, tile_height, tile_width = (32, 8, 8) if grad.shape[1] > 8 * _classes(trans) else (8, 8, 16)
        tiles = shape[0] * cdiv(shape[2], tile_height) * cdiv(shape[3], tile_width)
        ps_roi_backward_kernel[(tiles * groups[0] * groups[1] * _channel_blocks(grad, trans, block),)](
            grad, *grad.stride(), *_geometry(result, rois, trans, rule, bins, groups, scale, samples, trans_std),
            block, tile_height, tile_width, CANDIDATE_BLOCK, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return result


def ps_roi_trans_backward(grad: Tensor, data: Tensor, rois: Tensor, trans: Tensor, *options: Any) -> Tensor:
    result = trans.new_empty(trans.shape)
    if result.numel():
        count, channels, parts, _ = trans.shape
        ps_roi_trans_backward_kernel[(count * (channels // 2) * cdiv(parts * parts, BIN_BLOCK),)](
            result, grad, *grad.stride(), *_geometry(data, rois, trans, *options),
            CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
    return result


def _classes(trans: Tensor | None) -> int:
    return 1 if trans is None else trans.shape[1] // 2


def _channel_blocks(pooled: Tensor, trans: Tensor | None, block: int) -> int:
    return _classes(trans) * cdiv(pooled.shape[1] // _classes(trans), block)


def _geometry(
    data: Tensor, rois: Tensor, trans: Tensor | None, rule: str, bins: Sequence[int], groups: Sequence[int],
    scale: float, samples: int, trans_std: float,
) -> tuple[Any, ...]:  # fmt: skip
    """The arguments that all three kernels take, from `data` to `DTYPE`."""
    images, channels, height, width = data.shape
    trans_strides, parts = ((0, 0, 0, 0), 1) if trans is None else (trans.stride(), trans.shape[2])
    dtype = triton_dtype(data, rois) if trans is None else triton_dtype(data, rois, trans)
    classes = _classes(trans)
    class_depth = channels // (groups[0] * groups[1] * classes)
    return (
        data, *data.stride(), rois, *rois.stride(), trans, *trans_strides, len(rois), images, height, width,
        *bins, *groups, classes, class_depth, parts, samples, scale, trans_std, rule, dtype,
    )  # fmt: skip
