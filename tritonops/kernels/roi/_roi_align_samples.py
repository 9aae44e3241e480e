"""Where RoIAlign's samples lie along one axis, and the two cells that each reads.

An `axis` is the tuple `(start, bin_size, samples, size)`: the RoI's first edge, a bin's signed length, the number of
samples in a bin and the map's length. All are floats: a RoI may have more samples than an integer can count.
`split_axis` appends what rounding took from the first two, and whether that is to be given back.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import divide
from tritonops.kernels.common.exact import NEAR, at_least, cell_and_fraction, minus, multiple, over, plus

FEW_SAMPLES = tl.constexpr(8)


class Sampling(NamedTuple):
    bins_y: Any
    bins_x: Any
    ratio: Any  # 0 for adaptive sampling
    aligned: Any


@triton.jit
def split_axis(low, high, bins, size, sampling_ratio, aligned) -> tuple[tl.tensor, ...]:
    """The `axis` of a RoI with the scaled edges `low` and `high`, which are pairs."""
    DTYPE: tl.constexpr = low[0].dtype
    shift = tl.where(aligned != 0, 0.5, 0.0).to(DTYPE), 0.0
    start = minus(low, shift)
    length = at_least(minus(minus(high, shift), start), (tl.where(aligned != 0, float("-inf"), 1.0).to(DTYPE), 0.0))
    axis = axis_from(start[0], length[0], bins, size, sampling_ratio)
    near = tl.abs(start[0]) + tl.abs(length[0]) < NEAR
    return axis[0], axis[1], axis[2], axis[3], start[1], over(length, bins.to(DTYPE))[1], near


@triton.jit
def axis_from(start, length, bins, size, sampling_ratio) -> tuple[tl.tensor, ...]:
    bin_size = divide(length, bins.to(start.dtype))
    samples = tl.where(sampling_ratio > 0, sampling_ratio.to(start.dtype), tl.maximum(tl.ceil(bin_size), 0))
    return start, bin_size, samples, size.to(start.dtype)


@triton.jit
def samples_between(axis, bin_index, low, high) -> tuple[tl.tensor, tl.tensor]:
    """The first of a bin's samples that may lie in [low, high], and how many may: a number bounded by that length."""
    start, bin_size, samples = axis[0], axis[1], axis[2]
    spread = (samples > FEW_SAMPLES) & (tl.abs(bin_size) > 1)
    per_cell = samples / tl.where(spread, bin_size, 1)
    edge = start + bin_index.to(start.dtype) * bin_size
    at_low, at_high = (low - edge) * per_cell, (high - edge) * per_cell
    first = tl.minimum(tl.maximum(tl.floor(tl.minimum(at_low, at_high)) - 1, 0), samples)
    stop = tl.minimum(tl.maximum(tl.ceil(tl.maximum(at_low, at_high)) + 1, 0), samples)
    count = tl.minimum(stop - first, (high - low) * tl.abs(per_cell) + 4)
    return tl.where(spread, first, 0), tl.where(spread, count, samples).to(tl.int32)


@triton.jit
def sample_position(axis, bin_index, sample) -> tl.tensor:
    start, bin_size, samples, _ = axis
    return start + bin_index.to(start.dtype) * bin_size + divide((sample + 0.5) * bin_size, samples)


@triton.jit
def sample_taps(axis, bin_index, sample, wanted) -> tuple[tl.tensor, ...]:
    """The cell at or before a sample, its share of the bin's mean, and the next cell's share.

    A share is 0 where the cell must not be read: off the map, or if the sample isn't `wanted`.
    """
    start, bin_size, samples, size, start_error, bin_error, near = axis
    edge = plus((start, start_error), multiple((bin_size, bin_error), bin_index.to(start.dtype)))
    position, error = plus(edge, over(multiple((bin_size, bin_error), sample + 0.5), samples))
    counts = wanted & (position >= -1) & (position <= size)
    cell, fraction = cell_and_fraction(
        tl.where(counts, position, 0), tl.where(counts, tl.where(near, error, 0), 0), size
    )
    share = tl.where(counts, 1 / samples, 0)
    return cell, (1 - fraction) * share, fraction * share
