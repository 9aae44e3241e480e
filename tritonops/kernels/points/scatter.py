"""The features of points, reduced over each voxel without atomics.

The sorted points are cut into chunks of equal length, whatever voxels they are in, and a thread walks one channel of
one chunk. A voxel strictly inside a chunk is finished there. The chunk's first and last may go on in its neighbours, so
it passes those two on, as entries of a list that is 16 times shorter. The same kernel reduces that list, until one
chunk is left. So every thread has the same work however the points crowd, and sums are trees of a fixed shape.

Beside each sum runs a `SHRUNK` one that can't overflow. It gives the result where the plain one did.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import INFINITY, cdiv, divide, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix, Vector
from tritonops.kernels.points._voxel_runs import voxel_runs

CHUNK = 32
THREADS = 128
SHRUNK = tl.constexpr(2.0**-32)


class Partial(NamedTuple):
    """Two entries for each chunk."""

    ranks: Any  # an entry's voxel, counted from 1
    totals: Any  # [entries, channels]


def scatter_points(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (count, channels), takes_max = feats.shape, reduce_type == "max"
    if count:
        order, ranks, voxel_coors, owners, spans = voxel_runs(coors)
    else:
        voxel_coors, owners = coors.new_empty(coors.shape), coors.new_empty(0, dtype=torch.int32)
        spans = owners.new_empty(0, 2)
    voxels = spans.shape[0]
    out, winners = feats.new_empty(voxels, channels), spans.new_empty(voxels, channels if takes_max else 0)
    if voxels and channels:
        _reduce(feats, order, ranks, out, winners if takes_max else None, spans if reduce_type == "mean" else None)
    return out, voxel_coors, owners, spans, winners


def _reduce(
    values: Tensor, order: Tensor | None, ranks: Tensor, out: Tensor, winners: Tensor | None, spans: Tensor | None
) -> None:
    dtype, channels, notes = compute_dtype(values), values.shape[1], None
    width = _width(channels)
    while True:
        count = values.shape[0]
        chunks = cdiv(count, CHUNK)
        rest = Partial(ranks.new_empty(2 * chunks), values.new_empty(2 * chunks, channels, dtype=dtype))
        rest_notes = (rest.totals if winners is None else ranks).new_empty(2 * chunks, channels)
        grid = (cdiv(chunks, THREADS // width) * cdiv(channels, width),)
        inputs, outputs = (Matrix(values, *values.stride()), order, ranks, notes), (out, winners, spans)
        _reduce_kernel.launch(
            grid, *inputs, *outputs, rest, rest_notes, count, channels, CHUNK, THREADS // width, width
        )
        if chunks == 1:
            return
        (ranks, values), order, notes = rest, None, rest_notes


def scatter_points_backward(grad: Tensor, owners: Tensor, spans: Tensor | None, winners: Tensor | None) -> Tensor:
    count, (voxels, channels) = owners.shape[0], grad.shape
    result, width = grad.new_empty(count, channels), _width(channels)
    if count and channels:
        rows = 4 * THREADS // width
        views = [None if tensor is None else Matrix(tensor, *tensor.stride()) for tensor in (grad, spans, winners)]
        grid, sizes = (cdiv(count, rows) * cdiv(channels, width),), (count, voxels, channels)
        _spread_kernel.launch(
            grid, *views, Vector(owners, *owners.stride()), result, *sizes, triton_dtype(grad), rows, width
        )
    return result


def _width(channels: int) -> int:
    """The channels of a program. Encoders reduce either a point's few raw numbers, or dozens of features."""
    return 4 if channels <= 16 else 32


@kernel(threads=THREADS)
def _reduce_kernel(
    values,
    order,  # the row of `values` at each entry; None if that is the entry itself
    ranks,
    notes,  # for each of `values`, its shrunk sum or the point that it came from; None if they are the features
    out,
    winners,  # None unless it is a maximum
    spans,  # None unless it is a mean
    rest,
    rest_notes,
    count,
    channels,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = rest.totals.dtype.element_ty
    NOTHING: tl.constexpr = 0.0 if winners is None else -INFINITY
    # Flat, with one element for each thread: a tile would have its indices moved between layouts at every step.
    lane, blocks = tl.arange(0, ROWS * WIDTH), tl.cdiv(channels, WIDTH)
    chunk = tl.program_id(0) // blocks * ROWS + lane // WIDTH
    channel = (tl.program_id(0) % blocks * WIDTH + lane % WIDTH).to(tl.int64)
    entry = chunk * CHUNK
    end = tl.where(channel < channels, tl.minimum(entry + CHUNK, count), 0)
    active = entry < end
    first, last = tl.load(ranks + entry, active, -1), tl.load(ranks + end - 1, active, -1)
    passed_on, column = 2 * chunk.to(tl.int64) * channels + channel, values.data + channel * values.column_stride

    blank = tl.full(lane.shape, 0 if winners is None else -1, rest_notes.dtype.element_ty)
    rank, total, note = first, tl.full(lane.shape, NOTHING, DTYPE), blank
    row = entry.to(tl.int64) if order is None else tl.load(order + entry, active, 0)
    steps = tl.minimum(count, CHUNK)
    while steps > 0:
        # The next entry's indices are asked for beside this one's value, so that a step waits for memory once.
        value = tl.load(column + row * values.row_stride, rank > 0, 0).to(DTYPE)
        if notes is None:
            noted = value * SHRUNK if winners is None else row.to(tl.int32)
        else:
            noted = tl.load(notes + row * channels + channel, rank > 0, blank)
        entry += 1
        next_rank = tl.load(ranks + entry, entry < end, -1)
        row = entry.to(tl.int64) if order is None else tl.load(order + entry, entry < end, 0)
        if winners is None:
            total, note = total + value, note + noted
        else:
            wins = (value > total) | ((value == total) & (note < 0))
            total, note = tl.where(wins, value, total), tl.where(wins, noted, note)

        closes, voxel = (rank > 0) & (rank != next_rank), rank.to(tl.int64) - 1
        whole = ((rank != first) & (rank != last)) | (count <= CHUNK)
        result, aside = total, passed_on + tl.where(rank == first, 0, channels)
        if winners is None:
            fits = tl.abs(total) < INFINITY
            result = tl.where(fits, total, note)
            if spans is not None:
                size = tl.load(spans + 2 * voxel + 1, closes & whole, 1) - tl.load(spans + 2 * voxel, closes & whole, 0)
                result = divide(result, size.to(DTYPE))
            result = tl.where(fits, result, result * (1 / SHRUNK))
        tl.store(out + voxel * channels + channel, result, closes & whole)
        tl.store(rest.totals + aside, total, closes & ~whole)
        tl.store(rest_notes + aside, note, closes & ~whole)
        if winners is not None:
            tl.store(winners + voxel * channels + channel, note, closes & whole)
        restarts = rank != next_rank
        rank, total, note = next_rank, tl.where(restarts, NOTHING, total), tl.where(restarts, blank, note)
        steps -= 1

    # A chunk inside one voxel has nothing for its second entry.
    tl.store(rest.totals + passed_on + channels, tl.full(lane.shape, NOTHING, DTYPE), active & (first == last))
    tl.store(rest_notes + passed_on + channels, blank, active & (first == last))
    tl.store(rest.ranks + 2 * chunk, first, active & (channel == 0))
    tl.store(rest.ranks + 2 * chunk + 1, last, active & (channel == 0))


@kernel(threads=THREADS)
def _spread_kernel(
    grad,
    spans,
    winners,
    owners,
    result,
    count,
    voxels,
    channels,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each point fetches its share of its voxel's gradient."""
    lane, blocks = tl.arange(0, ROWS * WIDTH), tl.cdiv(channels, WIDTH)
    point = (tl.program_id(0) // blocks * ROWS + lane // WIDTH).to(tl.int64)
    channel = (tl.program_id(0) % blocks * WIDTH + lane % WIDTH).to(tl.int64)
    present = (point < count) & (channel < channels)
    voxel = tl.load(owners.data + point * owners.stride, present, -1).to(tl.int64)
    shares = (voxel >= 0) & (voxel < voxels)
    share = tl.load(grad.data + voxel * grad.row_stride + channel * grad.column_stride, shares, 0).to(DTYPE)
    if winners is not None:
        winner = tl.load(winners.data + voxel * winners.row_stride + channel * winners.column_stride, shares, -1)
        share = tl.where(winner == point, share, 0)
    if spans is not None:
        span = spans.data + voxel * spans.row_stride
        share = divide(share, (tl.load(span + spans.column_stride, shares, 1) - tl.load(span, shares, 0)).to(DTYPE))
    tl.store(result + point * channels + channel, share, present)
