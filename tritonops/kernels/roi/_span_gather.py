"""The map's gradient for bins that are spans: programs own tiles, and gather from the bins that reach them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Maps, Vector
from tritonops.kernels.roi._spans import (
    REACH,
    SHARE,
    Sizes,
    cells_of,
    entry_of,
    load_spans,
    position_of,
    samples_near_a_cell,
    weights_at,
)
from tritonops.kernels.roi._tile_plan import (
    BLOCK_TERMS,
    NO_HIT,
    WORDS,
    between_rounds,
    join_parts,
    locate_tile,
    own_hits,
    plan_rounds,
    store_tile,
    take_first_hit,
    take_job,
    tiles_of_group,
    write_plan,
)

HEIGHT, WIDTH = tl.constexpr(2), tl.constexpr(8)  # of a tile
CHANNEL_WORDS = 128  # of a program: the sums must fit in registers
PART_LOAD = tl.constexpr(96)


@kernel()
def span_plan_kernel(work, plan, reach, sizes) -> None:
    group = tl.program_id(0)
    corners = locate_tile(tiles_of_group(plan, group), sizes.height, sizes.width, HEIGHT, WIDTH)
    bins, own = sizes.bins_y.to(tl.float32) * sizes.bins_x, reach + plan.first_roi.to(tl.int64) * REACH
    write_plan(work, plan, group, corners, own, bins, _reach, HEIGHT, WIDTH, PART_LOAD, True)


@triton.jit
def _reach(roi, reach) -> tuple[tl.tensor, ...]:
    at = reach + roi * REACH
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@kernel(threads=32)
def span_gather_kernel(
    work, plan, result, grad, winners, table, sizes, CHANNELS: tl.constexpr, ADD: tl.constexpr
) -> None:
    """`grad` is [K, bins, C]. So are `winners`, if each value came from one sample and not from the mean of all."""
    DTYPE: tl.constexpr = table.dtype.element_ty
    channels, height, width, bins = sizes.channels, sizes.height, sizes.width, sizes.bins_y * sizes.bins_x
    job = take_job(work, plan)
    if job.tile < 0:
        return
    image, top, left = locate_tile(job.tile, height, width, HEIGHT, WIDTH)
    channel = job.block.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    y, x = top + tl.arange(0, HEIGHT)[:, None, None], left + tl.arange(0, WIDTH)[None, :, None]

    total = tl.zeros((HEIGHT, WIDTH, CHANNELS), DTYPE)
    terms, earlier = 0, tl.zeros_like(total)
    first_word = 0
    while first_word * 32 < plan.rois:
        hit, pending = take_first_hit(own_hits(work, plan, job, first_word))
        while hit < NO_HIT:
            roi = (first_word * 32 + hit).to(tl.int64) + plan.first_roi
            hit, pending = take_first_hit(pending)
            first_bin = 0
            while first_bin < bins:
                meeting = _bins_that_meet(table, roi, first_bin, bins, top, left, height, width)
                while meeting != 0:
                    bin = first_bin + lowest_bit(meeting)
                    meeting &= meeting - 1
                    entry, at = entry_of(table, roi, bin, bins), (roi * bins + bin) * channels + channel
                    rows, columns = load_spans(entry, bins)
                    upstream = tl.load(grad.data + at, channel < channels, 0).to(DTYPE)
                    if winners is None:
                        down = weights_at(rows, y, samples_near_a_cell(rows), height)[0] * tl.load(entry + SHARE * bins)
                        across = weights_at(columns, x, samples_near_a_cell(columns), width)[0]
                    else:
                        winner = tl.load(winners.data + at, channel < channels, -1)
                        row = tl.maximum(winner, 0) // columns.samples.to(winner.dtype)
                        down = tl.where(winner >= 0, _weight(rows, row, y, height), 0)
                        across = _weight(columns, winner - row * columns.samples.to(winner.dtype), x, width)
                    weight = down * across
                    total = tl.where(weight > 0, tl.fma(weight, upstream, total), total)
                    terms += 1
                    if terms == BLOCK_TERMS:
                        earlier, total = add_compensated(earlier, 0.0, total)
                        terms = 0
                first_bin += 32
        first_word += WORDS

    total, complete, _held = join_parts(work, plan, job, earlier + total, 0)
    if complete:
        store_tile((result, image, channel, y, x, channel < channels, height, width), total, ADD)


@triton.jit
def _bins_that_meet(table, roi, first_bin, bins, top, left, height, width) -> tl.tensor:
    """A bit for each of 32 bins: whether it reads the tile."""
    lane = tl.arange(0, 32)
    rows, columns = load_spans(entry_of(table, roi, tl.minimum(first_bin + lane, bins - 1), bins), bins)
    first_y, end_y = cells_of(rows, height)
    first_x, end_x = cells_of(columns, width)
    meets = (first_y < top + HEIGHT) & (end_y > top) & (first_x < left + WIDTH) & (end_x > left)
    return tl.sum(tl.where(meets & (first_bin + lane < bins), 1 << lane, 0)).to(tl.uint32)


@triton.jit
def _weight(span, sample, cell, size) -> tl.tensor:
    return tl.maximum(1 - tl.abs(position_of(span, sample.to(span.step.dtype), size) - (cell - span.origin)), 0)


def gather_map_gradient(
    grad: Tensor, winners: Tensor | None, table: Tensor, reach: Tensor, sizes: Sizes, shape: Sequence[int],
    channels_last: bool,
) -> Tensor:  # fmt: skip
    """For a gradient and a map that both have elements."""
    tiles = sizes.images * cdiv(sizes.height, HEIGHT.value) * cdiv(sizes.width, WIDTH.value)
    block, sum_words = CHANNEL_WORDS * 4 // table.itemsize, HEIGHT.value * WIDTH.value * CHANNEL_WORDS
    bins, blocks = sizes.bins_y * sizes.bins_x, cdiv(sizes.channels, block)
    rounds = plan_rounds(sizes.rois, tiles, blocks, sum_words, bins, PART_LOAD.value, 0, True)
    result = empty_features(grad if len(rounds) == 1 else between_rounds(grad), shape, channels_last)
    work = grad.new_empty(rounds[0].words, dtype=torch.int32)
    by_bin = Vector(grad.permute(0, 2, 3, 1).contiguous(), 1)  # several tiles read each bin's channels
    notes = None if winners is None else Vector(winners.contiguous(), 1)
    for plan, _, grid in rounds:
        span_plan_kernel.launch((plan.groups,), work, plan, reach, sizes)
        span_gather_kernel.launch(
            grid, work, plan, Maps(result, *result.stride()), by_bin, notes, table, sizes, block, plan.first_roi > 0
        )
    return result if len(rounds) == 1 else result.to(grad.dtype)
