"""The gradient of rotated RoIAlign, as a `_bin_gather`. Each lane adds up the weights of one bin's samples."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import cdiv, rounded, triton_dtype
from tritonops.kernels.common.exact import pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix
from tritonops.kernels.roi._bin_gather import (
    HEIGHT,
    PLAN_THREADS,
    WIDTH,
    Gather,
    gather_tile,
    plan_or_copy,
    spread_by_weight,
)
from tritonops.kernels.roi._bin_walk import LANES
from tritonops.kernels.roi._roi_align_samples import sample_position, samples_between
from tritonops.kernels.roi._rotated_frames import Pooling, load_frame, load_lattice, load_turn, place_sample, shadow_of
from tritonops.kernels.roi._tile_plan import cells_between

TURNED = tl.constexpr(PLAN_THREADS)  # RoIs get their sine and cosine from one program
ITEMS = tl.constexpr(14)  # of each RoI's table: its sine, cosine and lattice


@kernel(threads=PLAN_THREADS)
def roi_align_rotated_plan_kernel(
    work, plan, copy, grad, sizes, rois, pooling, scale: tl.float64, DTYPE: tl.constexpr, PART_LOAD: tl.constexpr
) -> None:
    """The first programs tabulate each RoI's sine and cosine, which take float64, and its lattice."""
    program, factor = tl.program_id(0) - tl.cdiv(plan.rois, TURNED), pair_of_argument(scale, DTYPE)
    if program >= 0:
        arguments = plan.first_roi, rois, pooling, factor[0]
        plan_or_copy(work, plan, copy, grad, sizes, program, arguments, _reach, PART_LOAD)
    else:
        roi = tl.program_id(0).to(tl.int64) * TURNED + tl.arange(0, TURNED)
        real = plan.first_roi + tl.minimum(roi, plan.rois - 1)
        turn = load_turn(rois, real, pooling, DTYPE)
        frame = load_frame(rois, real, turn, pooling, factor[0])[1]
        items = turn[:2] + load_lattice(rois, real, turn, frame, pooling, factor)
        for item in tl.static_range(ITEMS):
            tl.store(work.to(tl.pointer_type(DTYPE)) + roi * ITEMS + item, items[item], roi < plan.rois)


@triton.jit
def _reach(roi, arguments) -> tuple[tl.tensor, ...]:
    first_roi, rois, pooling, factor = arguments
    turn = load_turn(rois, first_roi + roi, pooling, factor.dtype)
    image, frame, valid, _fill = load_frame(rois, first_roi + roi, turn, pooling, factor)
    half_u, half_v, sin, cos = tl.abs(frame.u[0]), tl.abs(frame.v[0]), tl.abs(frame.sin), tl.abs(frame.cos)
    slack = 1e-5 * (tl.abs(frame.x) + tl.abs(frame.y) + half_u + half_v + 1)  # the frame's is capped
    reach_x, reach_y = half_u * cos + half_v * sin + slack, half_u * sin + half_v * cos + slack
    top, bottom = cells_between(frame.y - reach_y, frame.y + reach_y, pooling.height)
    left, right = cells_between(frame.x - reach_x, frame.x + reach_x, pooling.width)
    return tl.where(valid, image, -1), top, bottom, left, right


@kernel(threads=32, unit=["result.channel_stride", "result.x_stride"])
def roi_align_rotated_backward_kernel(
    work, plan, copy, result, sizes, rois, pooling, scale: tl.float64,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    arguments = work.to(tl.pointer_type(DTYPE)), plan.first_roi, rois, pooling, rounded(scale, DTYPE)
    gather_tile(
        work, plan, copy, result, None, sizes, arguments, _window, _note, spread_by_weight,
        DTYPE, CHANNELS, ADD,
    )  # fmt: skip


@triton.jit
def _frame_and_shadow(roi, walk) -> tuple:
    tables, first_roi, rois, pooling, factor = walk.own
    table, zero = tables + roi * ITEMS, tl.zeros_like(walk.left)
    frame = load_frame(rois, first_roi + roi.to(tl.int64), (tl.load(table), tl.load(table + 1)), pooling, factor)[1]
    return frame, shadow_of(frame, walk.left, walk.top, zero + WIDTH, zero + HEIGHT)


@triton.jit
def _window(roi, walk) -> tuple[tl.tensor, ...]:
    frame, shadow = _frame_and_shadow(roi, walk)
    rows = _bins_between(frame.v, walk.sizes.rows, shadow[2], shadow[3])
    return rows + _bins_between(frame.u, walk.sizes.columns, shadow[0], shadow[1])


@triton.jit
def _bins_between(axis, bins, low, high) -> tuple[tl.tensor, tl.tensor]:
    """The bins [first, end) that may have a sample in [low, high]. Samples keep half a step from a bin's edges."""
    start, bin_size, samples, _size = axis
    bin_size, limit = tl.where(tl.abs(bin_size) > 1e-30, bin_size, 1e-30), bins.to(start.dtype)
    one, other = (low - start) / bin_size, (high - start) / bin_size
    margin = 0.5 / tl.maximum(samples, 1) - 1e-5 * limit
    first, end = tl.floor(tl.minimum(one, other) + margin), tl.ceil(tl.maximum(one, other) - margin)
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)


@triton.jit
def _note(bins, walk) -> tuple[tl.tensor, tl.tensor]:
    """The weight of each of the tile's cells in each bin's mean."""
    roi, row, column = bins
    top, left = walk.top, walk.left
    frame, shadow = _frame_and_shadow(roi, walk)
    DTYPE: tl.constexpr = frame.x.dtype
    lattice = ()
    for item in tl.static_range(2, ITEMS):
        lattice += (tl.load(walk.own[0] + roi * ITEMS + item),)  # type: ignore[assignment]
    first_u, u_count = samples_between(frame.u, column, shadow[0], shadow[1])
    first_v, v_count = samples_between(frame.v, row, shadow[2], shadow[3])
    i = tl.where(frame.near, column.to(DTYPE) * frame.u[2] + first_u, 0)
    j = tl.where(frame.near, row.to(DTYPE) * frame.v[2] + first_v, 0)
    weights = tl.zeros((HEIGHT, WIDTH, LANES), DTYPE)
    m, u_steps, v_steps = 0, tl.max(u_count), tl.max(v_count)
    while m < v_steps:
        v = sample_position(frame.v, row, first_v + m)
        line = tl.zeros_like(weights)  # thousands of samples may share a cell, but only 64 of a line
        n = 0
        while n < u_steps:
            u = sample_position(frame.u, column, first_u + n)
            x, x_tail, y, y_tail, counts = place_sample(frame, lattice, u, v, i + n, j + m)
            counts &= (m < v_count) & (n < u_count)
            down = _tents(y, y_tail, counts, top, tl.arange(0, HEIGHT)[:, None, None], frame.v[3])
            line = tl.fma(down, _tents(x, x_tail, counts, left, tl.arange(0, WIDTH)[None, :, None], frame.u[3]), line)
            n += 1
        weights += line
        m += 1
    return tl.max(tl.max(weights, 0), 0) > 0, weights * frame.share[None, None, :]


@triton.jit
def _tents(position, tail, counts, first_cell, steps, size) -> tl.tensor:
    """The weights of a tile's cells along one axis, for samples that are first moved onto the map."""
    MIDDLE: tl.constexpr = steps.numel // 2  # counting from there loses the fewest digits
    middle = (first_cell + MIDDLE).to(position.dtype)
    place = tl.minimum(tl.maximum((position - middle) + tail, -middle), size - 1 - middle)
    return tl.maximum(1 - tl.abs(tl.where(counts, place, MIDDLE + 1)[None, None, :] - (steps - MIDDLE)), 0)


def roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, shape: Sequence[int], channels_last: bool,
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Tensor:  # fmt: skip
    if not (grad.numel() and all(shape)):
        return empty_features(grad, shape, channels_last).zero_()
    dtype, settings = triton_dtype(grad, rois), tuning()
    block, part_load = settings.roi_align_rotated_backward_channels, settings.roi_align_rotated_backward_part_load
    gather = Gather(grad, shape, channels_last, dtype, block, part_load, ITEMS.value)
    pooling = Pooling(shape[0], *gather.sizes[2:], sampling_ratio, int(aligned), int(clockwise))
    arguments = gather.sizes, Matrix(rois, *rois.stride()), pooling, scale, dtype
    for common, programs, grid, add in gather.rounds():
        programs += cdiv(common[1].rois, TURNED.value)
        roi_align_rotated_plan_kernel.launch((programs,), *common, gather.grad, *arguments, part_load)
        roi_align_rotated_backward_kernel.launch(grid, *common, gather.maps(), *arguments, gather.channels, add)
    return gather.result()
