"""A map's gradient as a gather of bins, for the operators whose bins don't form an upright grid of shared weights.

It follows `_tile_plan`. Beside the plan, the first launch copies the upstream gradient to [RoIs, bins, channels],
because several tiles read each bin's channels together. In the second, a warp takes a `_bin_walk`, and each thread
holds the whole tile for its channels.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_features
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.views import Maps
from tritonops.kernels.roi._bin_walk import integer_of_lane, of_lane, sum_over_bins
from tritonops.kernels.roi._layout import last_axis_first
from tritonops.kernels.roi._tile_plan import (
    Plan,
    between_rounds,
    join_parts,
    locate_tile,
    plan_rounds,
    store_tile,
    take_job,
    tiles_of_group,
    write_plan,
)

HEIGHT, WIDTH = tl.constexpr(2), tl.constexpr(8)  # of a tile. A row of float32 fills a memory sector.
COPIED = tl.constexpr(64)  # a program copies this many bins of this many channels
MAX_BINS = 2**30  # they are numbered in 32 bits
PLAN_THREADS = 256  # with fewer, they run out of registers
ROI_LOAD = 8  # stands for the bins that a tile shares with its neighbours, which its load leaves out
_ROI_LOAD = tl.constexpr(ROI_LOAD)


class Sizes(NamedTuple):
    images: Any
    channels: Any
    height: Any
    width: Any
    rows: Any  # of bins
    columns: Any


class Walk(NamedTuple):
    """The `arguments` of `sum_over_bins`."""

    own: Any  # the operator's
    sizes: Sizes
    top: Any  # of the tile
    left: Any
    exists: Any  # for each of the program's channels
    copy: Any  # [RoIs, bins, C], from the first of those
    picks: Any  # likewise: where a maximum came from. For a mean it is the copy again, and goes unread.


@triton.jit
def plan_or_copy(work, plan, copy, grad, sizes, program, arguments, REACH: tl.constexpr, LOAD: tl.constexpr) -> None:
    """One program of the first launch. `REACH` is as in `write_plan`, and `LOAD` is its `PART_LOAD`."""
    channels, bins = sizes.channels, sizes.rows * sizes.columns
    if program < plan.groups:
        corners = locate_tile(tiles_of_group(plan, program), sizes.height, sizes.width, HEIGHT, WIDTH)
        write_plan(work, plan, program, corners, arguments, bins.to(tl.float32), REACH, HEIGHT, WIDTH, LOAD, _ROI_LOAD)
    else:
        rest, block = (program - plan.groups) // tl.cdiv(bins, COPIED), (program - plan.groups) % tl.cdiv(bins, COPIED)
        roi, bin = (rest // tl.cdiv(channels, COPIED)).to(tl.int64), block * COPIED + tl.arange(0, COPIED)
        channel = (rest % tl.cdiv(channels, COPIED)).to(tl.int64) * COPIED + tl.arange(0, COPIED)
        row, column = (bin // sizes.columns).to(tl.int64), (bin % sizes.columns).to(tl.int64)
        planes = grad.data + (plan.first_roi + roi) * grad.image_stride + channel * grad.channel_stride
        places = row * grad.y_stride + column * grad.x_stride
        inside = (channel < channels)[None, :, None] & (bin < bins)[None, None, :]
        values = tl.load(last_axis_first(planes[None, :, None], places[None, None, :]), inside)
        lines = copy + (roi * bins + bin) * channels
        tl.store(lines[None, None, :] + channel[None, :, None], values, inside)


@triton.jit
def cells_of_tile(walk) -> tuple[tl.tensor, tl.tensor]:
    return walk.top + tl.arange(0, HEIGHT)[:, None, None], walk.left + tl.arange(0, WIDTH)[None, :, None]


@triton.jit
def _fetch(bins, lane, walk) -> tuple[tl.tensor, tl.tensor]:
    """A bin's gradient and its picks."""
    roi, row, column = bins
    sizes = walk.sizes
    number = (roi * sizes.rows + row) * sizes.columns + column  # the copy's size keeps it within 32 bits
    at, channel = integer_of_lane(number, lane).to(tl.int64) * sizes.channels, tl.arange(0, walk.exists.numel)
    upstream = tl.load(walk.copy + at + channel, walk.exists, 0)
    return upstream[None, None, :], tl.load(walk.picks + at + channel, walk.exists, -1)[None, None, :]


@triton.jit
def spread_by_weight(total, notes, lane, fetched, _walk) -> tl.tensor:
    """The `SPREAD` of a mean, whose notes are the weights of the tile's cells."""
    weights = of_lane(notes, lane)
    # Not a product with 0, which would carry an infinite gradient to cells outside the bin.
    return tl.where(weights > 0, tl.fma(weights, fetched[0].to(total.dtype), total), total)


@triton.jit
def gather_tile(
    work, plan, copy, result, picks, sizes, own, WINDOW: tl.constexpr, NOTE: tl.constexpr,
    SPREAD: tl.constexpr, DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """One program of the second launch. The three functions are those of `sum_over_bins`, and get a `Walk`."""
    _images, channels, height, width, rows, columns = sizes
    job = take_job(work, plan)
    if job.tile >= 0:
        image, top, left = locate_tile(job.tile, height, width, HEIGHT, WIDTH)
        first_channel = job.block.to(tl.int64) * CHANNELS
        own_picks = copy if picks is None else picks + plan.first_roi.to(tl.int64) * rows * columns * channels
        exists = tl.arange(0, CHANNELS) < channels - job.block * CHANNELS
        walk = Walk(own, sizes, top, left, exists, copy + first_channel, own_picks + first_channel)
        zeros = tl.zeros((HEIGHT, WIDTH, CHANNELS), DTYPE)
        total = sum_over_bins(work, plan, job, zeros, walk, WINDOW, NOTE, _fetch, SPREAD)
        total, complete = join_parts(work, plan, job, total)
        if complete:
            y, x = cells_of_tile(walk)
            channel = first_channel + tl.arange(0, CHANNELS)[None, None, :]
            store_tile((result, image, channel, y, x, exists[None, None, :], height, width), total, ADD)


class Gather:
    """One call's rounds and memory. For each of its `rounds`, the operator launches its two kernels."""

    def __init__(
        self, grad: Tensor, shape: Sequence[int], channels_last: bool, dtype: tl.dtype, channel_words: int,
        part_load: int, table_items: int = 0,
    ) -> None:  # fmt: skip
        """The gradient and the map must have elements. A program takes `channel_words` of sums for each cell."""
        (images, channels, height, width), (count, _, rows, columns) = shape, grad.shape
        item_words, bins = dtype.primitive_bitwidth // 32, rows * columns
        if bins > MAX_BINS:
            raise ValueError(f"output_size must have at most 2**30 bins in the backward pass, got {rows} x {columns}")
        self.channels = channel_words // item_words
        self._rounds = plan_rounds(
            count, images * cdiv(height, HEIGHT.value) * cdiv(width, WIDTH.value), cdiv(channels, self.channels),
            HEIGHT.value * WIDTH.value * channel_words, bins + ROI_LOAD, part_load, table_items * item_words,
            bins * channels * grad.itemsize,
        )  # fmt: skip
        self._copiers = cdiv(bins, COPIED.value) * cdiv(channels, COPIED.value)
        self._layout = shape, channels_last
        self._work = grad.new_empty(self._rounds[0].words, dtype=torch.int32)
        self._copy = grad.new_empty(self._rounds[0].plan.rois * bins * channels)
        self.sizes = Sizes(images, channels, height, width, rows, columns)
        self.grad = Maps(grad, *grad.stride())
        self._maps: Maps | None = None

    def maps(self) -> Maps:
        """Of the result, which is made only now so that the first launch leaves sooner."""
        if self._maps is None:
            result = empty_features(self._copy if len(self._rounds) == 1 else between_rounds(self._copy), *self._layout)
            self._maps = Maps(result, *result.stride())
        return self._maps

    def rounds(self) -> Iterator[tuple[tuple[Tensor, Plan, Tensor], int, tuple[int], bool]]:
        """Both kernels' first three arguments, the programs of `plan_or_copy`, `gather_tile`'s grid, and its `ADD`."""
        for plan, _, grid in self._rounds:
            yield (self._work, plan, self._copy), plan.groups + plan.rois * self._copiers, grid, plan.first_roi > 0

    def result(self) -> Tensor:
        result = self.maps().data
        return result if len(self._rounds) == 1 else result.to(self._copy.dtype)
