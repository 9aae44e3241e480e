"""Position-sensitive pooling and its gradients. Where a bin lies is in `_ps_roi_taps`; this module tiles the work.

The output channels of one offset class share their bins' geometry, so a program computes it once for a block of them.
Without offsets there is one class. No kernel adds floats atomically.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import cdiv, rounded, triton_dtype
from tritonops.kernels.common.exact import add_compensated, pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._ps_roi_taps import RULES, Sizes, cell_weights, load_bin, may_reach, tap, tap_count
from tritonops.kernels.roi._rois import load_roi
from tritonops.kernels.roi._tile_plan import (
    BLOCK_TERMS,
    cells_between,
    join_parts,
    locate_tile,
    plan_rounds,
    set_aside,
    store_tile,
    take_job,
    tiles_of_group,
    write_plan,
)

CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, CANDIDATE_BLOCK = 8, 32, 4, 32


@kernel(unit=["maps.x_stride"])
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


@kernel()
def ps_roi_plan_kernel(
    work, plan, rois, sizes, scale: tl.float64,
    DTYPE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PART_LOAD: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps no hits: a RoI seldom has a given group's bin on a tile that it reaches, and offsets move bins anywhere."""
    group, arguments = tl.program_id(0), (rois, sizes, rounded(scale, DTYPE))
    corners = locate_tile(tiles_of_group(plan, group), sizes.height, sizes.width, HEIGHT, WIDTH)
    bins = (tl.cdiv(sizes.rows, sizes.group_rows) * tl.cdiv(sizes.columns, sizes.group_columns)).to(tl.float32)
    write_plan(work, plan, group, corners, arguments, bins, _reach, HEIGHT, WIDTH, PART_LOAD, False)


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    rois, sizes, factor = arguments
    image, x1, y1, x2, y2, valid, _fill = load_roi(rois, roi, sizes.images, factor, factor.dtype)
    top, bottom = cells_between(tl.minimum(y1, y2) - 0.5, tl.maximum(y1, y2) - 0.5, sizes.height)
    left, right = cells_between(tl.minimum(x1, x2) - 0.5, tl.maximum(x1, x2) - 0.5, sizes.width)
    return tl.where(valid, image, -1), top, bottom, left, right


@kernel(threads=32, unit=["result.x_stride"])
def ps_roi_backward_kernel(
    work, plan, result, grad, rois, trans, sizes, scale: tl.float64, trans_std: tl.float64,
    RULE: tl.constexpr, DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CANDIDATES: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one tile of one group over that group's bins, in their order. The parts of a tile take RoIs in turn."""
    job = take_job(work, plan)
    if job.tile < 0:
        return
    factor, std = pair_of_argument(scale, DTYPE), pair_of_argument(trans_std, DTYPE)
    _images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, _parts, _samples = sizes
    image, top, left = locate_tile(job.tile, height, width, HEIGHT, WIDTH)
    group, block = job.block % (group_rows * group_columns), job.block // (group_rows * group_columns)
    offset_class = (block % classes).to(tl.int64)
    member = block // classes * CHANNELS + tl.arange(0, CHANNELS)
    channel = offset_class * class_depth + member
    y, x = top + tl.arange(0, HEIGHT)[None, :, None], left + tl.arange(0, WIDTH)[None, None, :]
    first_row, own_rows = _bins_of(group // group_columns, group_rows, rows)
    first_column, own_columns = _bins_of(group % group_columns, group_columns, columns)
    own_bins = own_rows * own_columns
    planes = grad.data + channel * grad.channel_stride
    plane = channel[:, None, None] * group_rows * group_columns + group
    tile = result, image, plane, y, x, member[:, None, None] < class_depth, height, width

    # A candidate is one of the group's bins in one RoI. A block of them starts at bin `first_bin` of `first_roi`.
    total = tl.zeros((CHANNELS, HEIGHT, WIDTH), DTYPE)
    terms, moves = 0, tl.full((), 0, tl.int32)
    lane = tl.arange(0, CANDIDATES)
    count = plan.rois
    first_roi, first_bin = tl.where(own_bins > 0, job.part, count).to(tl.int64), tl.full((), 0, tl.int32)
    while first_roi < count:
        candidates, numbers = first_roi + (first_bin + lane) // own_bins * job.parts, (first_bin + lane) % own_bins
        real = tl.minimum(candidates, count - 1)
        # Most blocks of a large batch don't name this image at all, and cost only this.
        named = tl.floor(tl.load(rois.data + real * rois.row_stride).to(DTYPE)) == image.to(DTYPE)
        if tl.max(named.to(tl.int32)) > 0:
            owners, y_axes, x_axes, _fills, _y_reaches, _x_reaches = load_bin(
                real,
                offset_class,
                first_row + numbers // own_columns,
                first_column + numbers % own_columns,
                rois,
                trans,
                sizes,
                factor,
                std,
                RULE,
            )
            reaches = may_reach(y_axes, top, top + HEIGHT, RULE) & may_reach(x_axes, left, left + WIDTH, RULE)
            pending = tl.where(reaches & (owners == image) & (candidates < count), lane, CANDIDATES)
            hit = tl.min(pending)
            while hit < CANDIDATES:
                roi, number = first_roi + (first_bin + hit) // own_bins * job.parts, (first_bin + hit) % own_bins
                row, column = first_row + number // own_columns, first_column + number % own_columns
                source = row.to(tl.int64) * grad.y_stride + column.to(tl.int64) * grad.x_stride
                upstream = tl.load(planes + (roi * grad.image_stride + source), member < class_depth, other=0).to(DTYPE)
                _image, y_axis, x_axis, _fill, _y_reach, _x_reach = load_bin(
                    roi, offset_class, row, column, rois, trans, sizes, factor, std, RULE
                )
                weight = cell_weights(y_axis, y, height, RULE) * cell_weights(x_axis, x, width, RULE)
                total = tl.where(weight > 0, total + upstream[:, None, None] * weight, total)
                terms += 1
                if terms == BLOCK_TERMS:
                    total = set_aside(work, plan, job, total, moves, tile, False)
                    terms, moves = 0, moves + 1
                pending = tl.where(lane == hit, CANDIDATES, pending)
                hit = tl.min(pending)
        first_roi += (first_bin + CANDIDATES) // own_bins * job.parts
        first_bin = (first_bin + CANDIDATES) % own_bins

    total, complete, held = join_parts(work, plan, job, total, moves)
    if complete:
        store_tile(tile, total, held)


@kernel(unit=["maps.x_stride"])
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
    first_row, own_rows = _bins_of(part // parts, parts, rows)
    first_column, own_columns = _bins_of(part % parts, parts, columns)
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
def _bins_of(section, sections, bins) -> tuple[tl.tensor, ...]:
    """The first, and the number, of the bins i with `i * sections // bins == section`."""
    first = (section * bins + sections - 1) // sections
    return first, ((section + 1) * bins + sections - 1) // sections - first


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
    count, sizes = rois.shape[0], _sizes(data.shape, trans, bins, groups, sampling_ratio)
    out = data.new_empty(count, sizes.classes * sizes.class_depth, *bins)
    programs = count * cdiv(bins[0] * bins[1], BIN_BLOCK) * sizes.classes * cdiv(sizes.class_depth, CHANNEL_BLOCK)
    if programs:
        ps_roi_kernel.launch(
            (programs,), out, Maps(data, *data.stride()), count, Matrix(rois, *rois.stride()), _offsets(trans), sizes,
            scale, trans_std, RULES[rule], _dtype(data, rois, trans), CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK,
            threads=tuning().ps_roi_threads,
        )  # fmt: skip
    return out


def ps_roi_backward(
    grad: Tensor, rois: Tensor, trans: Tensor | None, shape: Sequence[int], channels_last: bool,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    result = empty_features(grad, shape, channels_last)
    count, sizes = rois.shape[0], _sizes(shape, trans, bins, groups, sampling_ratio)
    if not (count and result.numel()):
        return result.zero_()
    # Finding a tile's bins costs more than adding them, so a program takes all the channels that it can.
    block, tile_height, tile_width = (32, 8, 8) if sizes.class_depth > 8 else (8, 8, 16)
    tiles = sizes.images * cdiv(sizes.height, tile_height) * cdiv(sizes.width, tile_width)
    blocks = groups[0] * groups[1] * sizes.classes * cdiv(sizes.class_depth, block)
    dtype, boxes, part_load = (
        _dtype(grad, rois, trans),
        Matrix(rois, *rois.stride()),
        tuning().ps_roi_backward_part_load,
    )
    sum_words = block * tile_height * tile_width * dtype.primitive_bitwidth // 32
    own_bins = cdiv(bins[0], groups[0]) * cdiv(bins[1], groups[1])
    ((plan, words, grid),) = plan_rounds(count, tiles, blocks, sum_words, own_bins, part_load, 0, False)
    work = grad.new_empty(words, dtype=torch.int32)
    ps_roi_plan_kernel.launch(
        (plan.groups,), work, plan, boxes, sizes, scale, dtype, tile_height, tile_width, part_load
    )
    ps_roi_backward_kernel.launch(
        grid, work, plan, Maps(result, *result.stride()), Maps(grad, *grad.stride()), boxes, _offsets(trans), sizes,
        scale, trans_std, RULES[rule], dtype, block, tile_height, tile_width, CANDIDATE_BLOCK,
    )  # fmt: skip
    return result


def ps_roi_trans_backward(
    grad: Tensor, data: Tensor, rois: Tensor, trans: Tensor,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    count, sizes = rois.shape[0], _sizes(data.shape, trans, bins, groups, sampling_ratio)
    result = trans.new_empty(*trans.shape)
    if programs := count * sizes.classes * cdiv(sizes.parts * sizes.parts, BIN_BLOCK):
        ps_roi_trans_backward_kernel.launch(
            (programs,), result, Maps(grad, *grad.stride()), Maps(data, *data.stride()), count,
            Matrix(rois, *rois.stride()), _offsets(trans), sizes, scale, trans_std, RULES[rule],
            _dtype(data, rois, trans), CHANNEL_BLOCK, BIN_BLOCK, TAP_BLOCK, threads=tuning().ps_roi_threads,
        )  # fmt: skip
    return result


def _sizes(
    shape: Sequence[int], trans: Tensor | None, bins: Sequence[int], groups: Sequence[int], samples: int
) -> Sizes:
    images, channels, height, width = shape
    classes, parts = (1, 1) if trans is None else (trans.shape[1] // 2, trans.shape[2])
    class_depth = channels // (groups[0] * groups[1] * classes)
    return Sizes(images, height, width, bins[0], bins[1], groups[0], groups[1], classes, class_depth, parts, samples)


def _offsets(trans: Tensor | None) -> Maps | None:
    return None if trans is None else Maps(trans, *trans.stride())


def _dtype(data: Tensor, rois: Tensor, trans: Tensor | None) -> tl.dtype:
    return triton_dtype(data, rois) if trans is None else triton_dtype(data, rois, trans)
