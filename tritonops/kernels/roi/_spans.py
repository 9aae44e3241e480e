"""Bins of evenly spaced bilinear samples, each of which may lie anywhere: a table of them, and how to read it.

Along one axis a bin's samples on the map are a `Span`. A first launch finds them in float64. Since they count from a
whole cell nearby, float32 is then exact enough, and no other kernel has to class a RoI or an offset.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import all_finite, cdiv, divide, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._rois import load_roi

# The table is [K, FIELDS, bins]. After two spans it has:
FILL = tl.constexpr(8)  # what a bin without samples gives: 0 or NaN
SHARE = tl.constexpr(9)  # of one sample in the mean
OFF_MAP = tl.constexpr(10)  # 0 if all samples are on the map, else 1 if the first is, else 2
GAINS = tl.constexpr(11)  # the share, times the cells that a unit of offset moves a bin: in x, then in y
FIELDS = tl.constexpr(13)
# A RoI's reach is its image, the rows and columns [first, end) that its bins read, and the bits of a `Drift` for each.
DRIFTS, REACH = tl.constexpr(5), tl.constexpr(11)
PLACED = tl.constexpr(64)
FAR = tl.constexpr(2**30)


class Span(NamedTuple):
    """Sample i lies at `origin + first + i * step`. The fields are floats."""

    origin: Any
    first: Any
    step: Any
    samples: Any


class Drift(NamedTuple):
    """However they have moved, the bins of row or column i read only the cells from `low + i * pitch` to before
    `high + i * pitch`. The fields are float32."""

    pitch: Any
    low: Any
    high: Any


class Sizes(NamedTuple):
    rois: Any
    images: Any
    channels: Any
    height: Any
    width: Any
    bins_y: Any
    bins_x: Any


@kernel(threads=PLACED.value)
def spans_kernel(table, reach, rois, offset, sizes, scale: tl.float64, gamma: tl.float64, ratio, aligned) -> None:
    DTYPE: tl.constexpr = table.dtype.element_ty
    roi, bins = tl.program_id(0).to(tl.int64), sizes.bins_y * sizes.bins_x
    image, x1, y1, x2, y2, valid, fill = load_roi(rois, roi, sizes.images, rounded(scale, DTYPE), DTYPE)
    samples_y = _samples_in_bin(y1, y2, sizes.bins_y, ratio, aligned)
    samples_x = _samples_in_bin(x1, x2, sizes.bins_x, ratio, aligned)
    top, height = _extent(rois, roi, 2, valid, rounded(scale, tl.float64), aligned)
    left, width = _extent(rois, roi, 1, valid, rounded(scale, tl.float64), aligned)
    gain_y, gain_x = rounded(gamma, tl.float64) * height, rounded(gamma, tl.float64) * width
    share = 1 / tl.maximum(samples_y * samples_x, 1)

    first_y, end_y, first_x, end_x, start = 0 * bins + FAR, 0 * bins, 0 * bins + FAR, 0 * bins, 0
    drift_y, drift_x = _no_drift(height / sizes.bins_y), _no_drift(width / sizes.bins_x)
    while start < bins:
        bin = tl.minimum(tl.arange(0, PLACED) + start, bins - 1)
        row, column = bin // sizes.bins_x, bin % sizes.bins_x
        y, x = top + tl.zeros((PLACED,), tl.float64), left + tl.zeros((PLACED,), tl.float64)
        if offset is not None:
            at = offset.data + roi * offset.image_stride + row.to(tl.int64) * offset.y_stride
            at += column.to(tl.int64) * offset.x_stride
            x += gain_x * tl.load(at).to(tl.float64)
            y += gain_y * tl.load(at + offset.channel_stride).to(tl.float64)
        finite = all_finite((y, x))
        rows, skipped_y = _span(tl.where(finite, y, 0), height / sizes.bins_y, row, samples_y, sizes.height, DTYPE)
        columns, skipped_x = _span(tl.where(finite, x, 0), width / sizes.bins_x, column, samples_x, sizes.width, DTYPE)
        reads = finite & (tl.where(valid, tl.minimum(rows.samples, columns.samples), 0) > 0)
        rows = Span(rows.origin, rows.first, rows.step, tl.where(reads, rows.samples, 0))
        columns = Span(columns.origin, columns.first, columns.step, tl.where(reads, columns.samples, 0))
        cut = (rows.samples < samples_y) | (columns.samples < samples_x)

        entry, wanted = entry_of(table, roi, bin, bins), tl.arange(0, PLACED) + start < bins
        fields = (
            rows.origin, rows.first, rows.step, rows.samples,
            columns.origin, columns.first, columns.step, columns.samples,
            tl.where(valid, tl.where(finite, 0.0, float("nan")), fill), share,
            tl.where(skipped_y | skipped_x, 2, cut.to(tl.int32)), gain_x * share, gain_y * share,
        )  # fmt: skip
        for field in tl.static_range(FIELDS):
            tl.store(entry + field * bins, fields[field], wanted)
        low, high = cells_of(rows, sizes.height)
        first_y, end_y = tl.minimum(first_y, tl.min(tl.where(reads, low, FAR))), tl.maximum(end_y, tl.max(high))
        drift_y = _widened(drift_y, row, low, high, reads)
        low, high = cells_of(columns, sizes.width)
        first_x, end_x = tl.minimum(first_x, tl.min(tl.where(reads, low, FAR))), tl.maximum(end_x, tl.max(high))
        drift_x = _widened(drift_x, column, low, high, reads)
        start += PLACED
    numbers = image, tl.minimum(first_y, end_y), end_y, tl.minimum(first_x, end_x), end_x
    reach += roi * REACH
    for field in tl.static_range(DRIFTS):
        tl.store(reach + field, numbers[field])
    for field in tl.static_range(3):
        tl.store(reach + DRIFTS + field, drift_y[field].to(tl.int32, bitcast=True))
        tl.store(reach + DRIFTS + 3 + field, drift_x[field].to(tl.int32, bitcast=True))


@triton.jit
def _no_drift(bin_size) -> Drift:
    """That of no bins. Any positive pitch would be right, and their size makes it tight."""
    far = tl.full((), FAR, tl.float32)
    return Drift(tl.minimum(tl.maximum(bin_size, 2.0**-10), FAR).to(tl.float32), far, -far)


@triton.jit
def _widened(drift, index, first, end, reads) -> Drift:
    low = tl.min(tl.where(reads, first - index * drift.pitch, drift.low))
    high = tl.max(tl.where(reads, end - index * drift.pitch, drift.high))
    return Drift(drift.pitch, tl.minimum(low, drift.low), tl.maximum(high, drift.high))


@triton.jit
def bins_near(drift_bits, bins, first_cell, end_cell) -> tuple[tl.tensor, tl.tensor]:
    """The rows or columns [first, end) of bins that may read the cells [first_cell, end_cell)."""
    at = drift_bits.to(tl.pointer_type(tl.float32), bitcast=True)
    pitch, low, high, limit = tl.load(at), tl.load(at + 1), tl.load(at + 2), bins.to(tl.float32)
    slack = 1e-6 * (tl.abs(low) + tl.abs(high) + end_cell + pitch * limit)  # more than all rounding errors
    first, end = tl.ceil((first_cell + 1 - high - slack) / pitch), tl.floor((end_cell - 1 - low + slack) / pitch) + 1
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)


@triton.jit
def _samples_in_bin(low, high, bins, ratio, aligned) -> tl.tensor:
    """Along one side, in float64. The RoI's own type decides, as in RoIAlign's mean."""
    length = tl.where(aligned != 0, (high - 0.5) - (low - 0.5), tl.maximum(high - low, 1))
    return tl.where(ratio > 0, ratio, tl.maximum(tl.ceil(divide(length, bins.to(low.dtype))), 0)).to(tl.float64)


@triton.jit
def _extent(rois, roi, column, valid, scale, aligned) -> tuple[tl.tensor, tl.tensor]:
    """Where a side starts, and its length."""
    at, stride = rois.data + roi * rois.row_stride, rois.column_stride.to(tl.int64)
    low = tl.load(at + column * stride, valid, 0).to(tl.float64) * scale
    length = tl.load(at + (column + 2) * stride, valid, 0).to(tl.float64) * scale - low
    return tl.where(aligned != 0, low - 0.5, low), tl.where(aligned != 0, length, tl.maximum(length, 1))


@triton.jit
def _span(start, bin_size, index, samples, size, DTYPE: tl.constexpr) -> tuple[Span, tl.tensor]:
    """The samples in [-1, size], ascending, and whether any lie before them."""
    limit, step = size.to(tl.float64), tl.abs(bin_size) / tl.maximum(samples, 1)
    lowest = start + (index + (bin_size < 0).to(tl.int32)) * bin_size + 0.5 * step
    pace = tl.maximum(step, 2.0**-100)
    skipped = tl.minimum(tl.maximum(tl.ceil((-1 - lowest) / pace), 0), samples)
    stop = tl.minimum(tl.floor((limit - lowest) / pace) + 1, samples)
    count = tl.minimum(tl.maximum(stop - skipped, 0), tl.where(size > 0, 2 * limit + 64, 0))
    position = tl.minimum(tl.maximum(lowest + skipped * step, -1), limit)
    origin, step = tl.floor(position), tl.minimum(step, limit + 2) + tl.zeros_like(position)
    return Span(origin.to(DTYPE), (position - origin).to(DTYPE), step.to(DTYPE), count.to(DTYPE)), skipped > 0


@triton.jit
def entry_of(table, roi, bin, bins) -> tl.tensor:
    return table + roi * FIELDS * bins + bin


@triton.jit
def load_spans(entry, bins) -> tuple[Span, Span]:
    """In y and in x."""
    return _load_span(entry, bins), _load_span(entry + 4 * bins, bins)


@triton.jit
def _load_span(at, bins) -> Span:
    return Span(tl.load(at), tl.load(at + bins), tl.load(at + 2 * bins), tl.load(at + 3 * bins))


@triton.jit
def cells_of(span, size) -> tuple[tl.tensor, tl.tensor]:
    """The cells [first, end) that a span reads. Without samples, `end` is 0."""
    last = span.origin + tl.floor(span.first + (span.samples - 1) * span.step)
    end = tl.where(span.samples > 0, tl.minimum(last + 2, size), 0)
    return tl.maximum(tl.minimum(span.origin, size - 1), 0).to(tl.int32), end.to(tl.int32)


@triton.jit
def position_of(span, sample, size) -> tl.tensor:
    """Counted from the span's origin, and moved onto the map."""
    return tl.minimum(tl.maximum(span.first + sample * span.step, -span.origin), size - 1 - span.origin)


@triton.jit
def samples_near_a_cell(span) -> tl.tensor:
    """At most this many give any one cell a weight."""
    return tl.minimum(span.samples, tl.floor(2 / tl.maximum(span.step, 1 / 64)) + 4)


@triton.jit
def weights_at(span, cell, near, size) -> tuple[tl.tensor, tl.tensor]:
    """What a span's samples take of `cell` in all, and its slope as they move. `near` bounds `samples_near_a_cell`."""
    place = cell - span.origin
    sample = tl.floor((place - 1 - span.first) * (1 / tl.maximum(span.step, 1 / 64)))
    sample = tl.maximum(tl.minimum(sample, span.samples - near), 0)
    weight, slope, taken = tl.zeros_like(place), tl.zeros_like(place), 0
    while taken < near.to(tl.int32):
        position = position_of(span, sample, size)
        weight += tl.where(sample < span.samples, tl.maximum(1 - tl.abs(position - place), 0), 0)
        moves = (sample < span.samples) & (span.first + sample * span.step >= -span.origin)
        moves &= position < size - 1 - span.origin
        before = tl.floor(position)
        slope += tl.where(moves, tl.where(before == place, -1, tl.where(before + 1 == place, 1, 0)), 0)
        sample += 1
        taken += 1
    return weight, slope


@triton.jit
def own_block(reach, maps, sizes, CHANNELS: tl.constexpr, BINS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A pooling program's RoI, channels [C, 1, 1], bins [1, B, 1] and planes. Channels vary slowest, for the cache."""
    blocks = tl.cdiv(sizes.bins_y * sizes.bins_x, BINS)
    rest, bin = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BINS + tl.arange(0, BINS)[None, :, None]
    roi = (rest % sizes.rois).to(tl.int64)
    channel = (rest // sizes.rois).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    image = maps.data + tl.load(reach + roi * REACH).to(tl.int64) * maps.image_stride
    return roi, channel, bin, image + tl.minimum(channel, sizes.channels - 1) * maps.channel_stride


def place_bins(
    like: Tensor, rois: Tensor, offset: Tensor | None, sizes: Sizes, scale: float, gamma: float, ratio: int,
    aligned: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The table of spans and the RoIs' reach. `like` is the map or a gradient, and has a say in the type."""
    dtype = compute_dtype(like, rois, rois if offset is None else offset)
    table = like.new_empty(sizes.rois, FIELDS.value, sizes.bins_y * sizes.bins_x, dtype=dtype)
    reach = like.new_empty(sizes.rois, REACH.value, dtype=torch.int32)
    spans_kernel.launch(
        (sizes.rois,), table, reach, Matrix(rois, *rois.stride()),
        None if offset is None else Maps(offset, *offset.stride()), sizes, scale, gamma, ratio, int(aligned),
    )  # fmt: skip
    return table, reach


def pooling_grid(sizes: Sizes, channels: int, bins: int) -> tuple[int]:
    return (sizes.rois * cdiv(sizes.bins_y * sizes.bins_x, bins) * cdiv(sizes.channels, channels),)
