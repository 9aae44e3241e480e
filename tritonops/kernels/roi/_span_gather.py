"""The map's gradient for bins that are spans, as a `_bin_gather`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.roi._bin_gather import (
    HEIGHT,
    PLAN_THREADS,
    WIDTH,
    Gather,
    cells_of_tile,
    gather_tile,
    plan_or_copy,
    spread_by_weight,
)
from tritonops.kernels.roi._bin_walk import of_lane
from tritonops.kernels.roi._spans import (
    DRIFTS,
    REACH,
    SHARE,
    Span,
    bins_near,
    cells_of,
    entry_of,
    load_spans,
    position_of,
    samples_near_a_cell,
    weights_at,
)

CHANNEL_WORDS = 128  # of a program: the sums must fit in registers
PART_LOAD = tl.constexpr(96)


@kernel(threads=PLAN_THREADS)
def span_plan_kernel(work, plan, copy, grad, reach, sizes) -> None:
    reach += plan.first_roi.to(tl.int64) * REACH
    plan_or_copy(work, plan, copy, grad, sizes, tl.program_id(0), reach, _reach, PART_LOAD)


@triton.jit
def _reach(roi, reach) -> tuple[tl.tensor, ...]:
    at = reach + roi * REACH
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@kernel(threads=32, unit=["result.channel_stride", "result.x_stride"])
def span_gather_kernel(
    work, plan, copy, result, winners, table, reach, sizes, CHANNELS: tl.constexpr, ADD: tl.constexpr
) -> None:
    """There are `winners` if each value came from one sample, and not from the mean of all."""
    NOTE: tl.constexpr = _note_weights if winners is None else _note_spans
    SPREAD: tl.constexpr = spread_by_weight if winners is None else _spread_to_winner
    gather_tile(
        work, plan, copy, result, winners, sizes, (table, reach, plan.first_roi), _window, NOTE, SPREAD,
        table.dtype.element_ty, CHANNELS, ADD,
    )  # fmt: skip


@triton.jit
def _window(roi, walk) -> tuple[tl.tensor, ...]:
    _table, reach, first_roi = walk.own
    drifts = reach + (first_roi + roi.to(tl.int64)) * REACH + DRIFTS
    rows = bins_near(drifts, walk.sizes.rows, walk.top, walk.top + HEIGHT)
    return rows + bins_near(drifts + 3, walk.sizes.columns, walk.left, walk.left + WIDTH)


@triton.jit
def _note_spans(own_bins, walk) -> tuple:
    """The notes are the spans in y and in x, and the share of a sample."""
    roi, row, column = own_bins
    table, _reaches, first_roi = walk.own
    sizes, top, left = walk.sizes, walk.top, walk.left
    bins = sizes.rows * sizes.columns
    entry = entry_of(table, first_roi + roi.to(tl.int64), row * sizes.columns + column, bins)
    rows, columns = load_spans(entry, bins)
    first_y, end_y = cells_of(rows, sizes.height)
    first_x, end_x = cells_of(columns, sizes.width)
    reaches = (first_y < top + HEIGHT) & (end_y > top) & (first_x < left + WIDTH) & (end_x > left)
    return reaches, (_lanes_last(rows), _lanes_last(columns), tl.load(entry + SHARE * bins))


@triton.jit
def _lanes_last(span) -> Span:
    return Span(span[0][None, None, :], span[1][None, None, :], span[2][None, None, :], span[3][None, None, :])


@triton.jit
def _note_weights(bins, walk) -> tuple[tl.tensor, tl.tensor]:
    reaches, spans = _note_spans(bins, walk)
    rows, columns, share = spans
    y, x = cells_of_tile(walk)
    sizes = walk.sizes
    down = weights_at(rows, y, tl.max(tl.where(reaches, samples_near_a_cell(rows), 0)), sizes.height)[0]
    across = weights_at(columns, x, tl.max(tl.where(reaches, samples_near_a_cell(columns), 0)), sizes.width)[0]
    return reaches, down * share * across


@triton.jit
def _spread_to_winner(total, spans, lane, fetched, walk) -> tl.tensor:
    upstream, winner = fetched
    y, x = cells_of_tile(walk)
    sizes = walk.sizes
    rows, columns = _span_of_lane(spans[0], lane), _span_of_lane(spans[1], lane)
    in_a_row = columns.samples.to(winner.dtype)
    row = tl.maximum(winner, 0) // in_a_row
    down = tl.where(winner >= 0, _weight(rows, row, y, sizes.height), 0)
    weight = down * _weight(columns, winner - row * in_a_row, x, sizes.width)
    return tl.where(weight > 0, tl.fma(weight, upstream.to(total.dtype), total), total)


@triton.jit
def _span_of_lane(span, lane) -> Span:
    return Span(of_lane(span[0], lane), of_lane(span[1], lane), of_lane(span[2], lane), of_lane(span[3], lane))


@triton.jit
def _weight(span, sample, cell, size) -> tl.tensor:
    return tl.maximum(1 - tl.abs(position_of(span, sample.to(span.step.dtype), size) - (cell - span.origin)), 0)


def gather_map_gradient(
    grad: Tensor, winners: Tensor | None, table: Tensor, reach: Tensor, shape: Sequence[int], channels_last: bool
) -> Tensor:
    """For a gradient and a map that both have elements."""
    gather = Gather(grad, shape, channels_last, triton_dtype(table), CHANNEL_WORDS, PART_LOAD.value)
    winners = None if winners is None else winners.contiguous()
    for common, programs, grid, add in gather.rounds():
        span_plan_kernel.launch((programs,), *common, gather.grad, reach, gather.sizes)
        span_gather_kernel.launch(
            grid, *common, gather.maps(), winners, table, reach, gather.sizes, gather.channels, add
        )
    return gather.result()
