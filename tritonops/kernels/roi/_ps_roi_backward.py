"""The map's gradient in position-sensitive pooling: a warp owns a tile of one group's planes, and takes a `_bin_walk`.

Each bin's gradient goes to one or two tiles, so it is read where it lies. The lanes hold the tile's cells.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import all_finite, cdiv
from tritonops.kernels.common.exact import pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._bin_walk import LANES, integer_of_lane, sum_over_bins
from tritonops.kernels.roi._ps_roi_taps import (
    RULES,
    bins_of,
    cell_weights,
    dtype_of,
    load_bin,
    may_reach,
    offsets_of,
    reach_of,
    sizes_of,
)
from tritonops.kernels.roi._tile_plan import (
    between_rounds,
    join_parts,
    locate_tile,
    plan_rounds,
    store_tile,
    take_job,
    tiles_of_group,
    write_plan,
)

SIDE = tl.constexpr(8)  # of a tile
OFFSETS = tl.constexpr(128)  # are read at once


class Walk(NamedTuple):
    first_roi: Any
    window: Any  # the group's bins
    offset_class: Any
    top: Any  # of the tile
    left: Any
    planes: Any  # of the upstream gradient
    exists: Any  # for each of those
    grad: Any
    sizes: Any


@kernel(threads=32)
def ps_roi_shifts_kernel(work, plan, trans, sizes, trans_std: tl.float64, DTYPE: tl.constexpr) -> None:
    """Tabulates the most that a RoI's bins move, as a share of its side. Offsets that aren't finite read nothing."""
    offsets = trans.data + (plan.first_roi + tl.program_id(0).to(tl.int64)) * trans.image_stride
    first, count, most = 0, 2 * sizes.classes * sizes.parts * sizes.parts, tl.zeros((OFFSETS,), DTYPE)
    while first < count:
        number = first + tl.arange(0, OFFSETS)
        line, column = number // sizes.parts, (number % sizes.parts).to(tl.int64)
        channel, row = (line // sizes.parts).to(tl.int64), (line % sizes.parts).to(tl.int64)
        at = channel * trans.channel_stride + row * trans.y_stride + column * trans.x_stride
        shift = tl.abs(tl.load(offsets + at, number < count, 0).to(DTYPE) * pair_of_argument(trans_std, DTYPE)[0])
        most = tl.maximum(most, tl.where(all_finite((shift,)), shift, 0))
        first += OFFSETS
    tl.store(work.to(tl.pointer_type(DTYPE)) + tl.program_id(0), tl.max(most))


@kernel(threads=256)
def ps_roi_plan_kernel(
    work,
    plan,
    rois,
    sizes,
    shifted,
    scale: tl.float64,
    RULE: tl.constexpr,
    DTYPE: tl.constexpr,
    PART_LOAD: tl.constexpr,
) -> None:
    group, shifts = tl.program_id(0), work.to(tl.pointer_type(DTYPE))
    corners = locate_tile(tiles_of_group(plan, group), sizes.height, sizes.width, SIDE, SIDE)
    bins = (tl.cdiv(sizes.rows, sizes.group_rows) * tl.cdiv(sizes.columns, sizes.group_columns)).to(tl.float32)
    factor = pair_of_argument(scale, DTYPE)
    write_plan(
        work, plan, group, corners, (plan.first_roi, rois, sizes, factor, shifts, shifted, RULE),
        bins, _reach, SIDE, SIDE, PART_LOAD, 0,
    )  # fmt: skip


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    first_roi, rois, sizes, factor, shifts, shifted = arguments[:6]
    return reach_of(first_roi + roi, rois, sizes, factor, tl.load(shifts + roi, shifted != 0, 0), arguments[6])


@kernel(threads=32, unit=["result.x_stride"])
def ps_roi_backward_kernel(
    work, plan, result, grad, rois, trans, sizes, scale: tl.float64, trans_std: tl.float64,
    RULE: tl.constexpr, DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    job = take_job(work, plan)
    if job.tile < 0:
        return
    factor, std = pair_of_argument(scale, DTYPE), pair_of_argument(trans_std, DTYPE)
    _images, height, width, rows, columns, group_rows, group_columns, classes, class_depth, _parts, _samples = sizes
    image, top, left = locate_tile(job.tile, height, width, SIDE, SIDE)
    group, block = job.block % (group_rows * group_columns), job.block // (group_rows * group_columns)
    offset_class = (block % classes).to(tl.int64)
    member = block // classes * CHANNELS + tl.arange(0, CHANNELS)
    channel = offset_class * class_depth + member
    first_row, own_rows = bins_of(group // group_columns, group_rows, rows)
    first_column, own_columns = bins_of(group % group_columns, group_columns, columns)
    window = first_row, first_row + own_rows, first_column, first_column + own_columns
    planes = grad.data + plan.first_roi.to(tl.int64) * grad.image_stride + channel * grad.channel_stride
    walk = Walk(plan.first_roi, window, offset_class, top, left, planes, member < class_depth, grad, sizes)
    total = sum_over_bins(
        work, plan, job, tl.zeros((CHANNELS, SIDE, SIDE), DTYPE), (walk, rois, trans, factor, std, RULE),
        _window, _note, _fetch, _spread,
    )  # fmt: skip
    total, complete = join_parts(work, plan, job, total)
    if complete:
        y, x = top + tl.arange(0, SIDE)[None, :, None], left + tl.arange(0, SIDE)[None, None, :]
        plane = channel[:, None, None] * (group_rows * group_columns) + group
        store_tile((result, image, plane, y, x, member[:, None, None] < class_depth, height, width), total, ADD)


@triton.jit
def _window(roi, arguments) -> tuple[tl.tensor, ...]:
    window, zeros = arguments[0].window, tl.zeros_like(roi)
    return zeros + window[0], zeros + window[1], zeros + window[2], zeros + window[3]


@triton.jit
def _note(bins, arguments) -> tuple:
    """The weights of the tile's rows, and of its columns."""
    roi, row, column = bins
    walk = arguments[0]
    RULE: tl.constexpr = arguments[5]
    _image, y_axis, x_axis, _fill, _y_reach, _x_reach = load_bin(
        walk.first_roi + roi.to(tl.int64), walk.offset_class, row, column, arguments[1], arguments[2], walk.sizes,
        arguments[3], arguments[4], RULE,
    )  # fmt: skip
    top, left, steps = walk.top, walk.left, tl.arange(0, SIDE)[None, :, None]
    reaches = may_reach(y_axis, top, top + SIDE, RULE) & may_reach(x_axis, left, left + SIDE, RULE)
    down = cell_weights(y_axis, reaches, top + steps, walk.sizes.height, RULE)
    across = cell_weights(x_axis, reaches, left + steps, walk.sizes.width, RULE)
    return reaches, (tl.reshape(down, (SIDE * LANES,)), tl.reshape(across, (SIDE * LANES,)))


@triton.jit
def _fetch(bins, lane, arguments) -> tl.tensor:
    walk = arguments[0]
    at = integer_of_lane(bins[0], lane).to(tl.int64) * walk.grad.image_stride
    at += integer_of_lane(bins[1], lane).to(tl.int64) * walk.grad.y_stride
    at += integer_of_lane(bins[2], lane).to(tl.int64) * walk.grad.x_stride
    return tl.load(walk.planes + at, walk.exists, 0)


@triton.jit
def _spread(total, notes, lane, upstream, _arguments) -> tl.tensor:
    own = tl.arange(0, SIDE) * LANES + lane
    weight = tl.gather(notes[0], own, 0)[None, :, None] * tl.gather(notes[1], own, 0)[None, None, :]
    return tl.where(weight > 0, tl.fma(upstream.to(total.dtype)[:, None, None], weight, total), total)


def ps_roi_backward(
    grad: Tensor, rois: Tensor, trans: Tensor | None, shape: Sequence[int], channels_last: bool,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    count, sizes = rois.shape[0], sizes_of(shape, trans, bins, groups, sampling_ratio)
    if not (count and all(shape)):
        return empty_features(grad, shape, channels_last).zero_()
    dtype, boxes, offsets = dtype_of(grad, rois, trans), Matrix(rois, *rois.stride()), offsets_of(trans)
    item_words, part_load, side = dtype.primitive_bitwidth // 32, tuning().ps_roi_backward_part_load, SIDE.value
    # Finding a tile's bins costs more than adding them, so a program takes all the channels that it can.
    block = 32 // item_words if sizes.class_depth > 8 else 8
    own_bins = cdiv(bins[0], groups[0]) * cdiv(bins[1], groups[1])
    rounds = plan_rounds(
        count, sizes.images * cdiv(sizes.height, side) * cdiv(sizes.width, side),
        groups[0] * groups[1] * sizes.classes * cdiv(sizes.class_depth, block), block * side * side * item_words,
        own_bins, part_load, 0 if trans is None else item_words,
        own_bins // 4,  # no memory, but it keeps a round's bins, which a walk counts, within 32 bits
    )  # fmt: skip
    result = empty_features(grad if len(rounds) == 1 else between_rounds(grad), shape, channels_last)
    work = grad.new_empty(rounds[0].words, dtype=torch.int32)
    for plan, _, grid in rounds:
        if offsets is not None:
            ps_roi_shifts_kernel.launch((plan.rois,), work, plan, offsets, sizes, trans_std, dtype)
        ps_roi_plan_kernel.launch(
            (plan.groups,), work, plan, boxes, sizes, int(trans is not None), scale, RULES[rule], dtype, part_load
        )
        ps_roi_backward_kernel.launch(
            grid, work, plan, Maps(result, *result.stride()), Maps(grad, *grad.stride()), boxes, offsets, sizes,
            scale, trans_std, RULES[rule], dtype, block, plan.first_roi > 0,
        )  # fmt: skip
    return result if len(rounds) == 1 else result.to(grad.dtype)
