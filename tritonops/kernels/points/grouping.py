"""Reads the features of points by index, one point for each result or a weighted sum of several taps.

Backward sorts the taps by their point, and each point sums its run, as `deformable/_runs.py` describes. Stacked clouds
are one cloud, which every row of indices reads as a batch of its own.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices
from tritonops.kernels.deformable._runs import direct_length, piece_at, sorted_runs, sum_of_pieces, sum_piece
from tritonops.kernels.points._clouds import Stack, cloud_of_rows, stack_of

RESULTS, READ_CHANNELS = tl.constexpr(512), tl.constexpr(8)  # of a program that reads
POINTS, SUMMED_CHANNELS = tl.constexpr(16), tl.constexpr(32)  # of one that sums
CROWD = tl.constexpr(32)


class Sizes(NamedTuple):
    batches: Any
    results: Any  # of a batch
    channels: Any
    points: Any  # of a batch, or of the whole stack


@triton.jit
def _locate(result, stack, sizes) -> tuple[tl.tensor, ...]:
    """Each result's batch and place in it, and its cloud's first point and number of points."""
    batch = result // sizes.results
    if stack is None:
        first, count = tl.zeros_like(batch), sizes.points
    else:
        first, count = cloud_of_rows(stack, batch, sizes.batches, sizes.points)
    return batch.to(tl.int64), (result % sizes.results).to(tl.int64), first, count


@triton.jit
def _load_tap(taps, batch, place, tap, live) -> tl.tensor:
    return tl.load(
        taps.data + batch * taps.batch_stride + place * taps.row_stride + tap * taps.column_stride.to(tl.int64), live, 0
    )


@triton.jit
def _read_tap(tap, offset, DTYPE: tl.constexpr) -> tl.tensor:
    source, exists, otherwise, weight = tap
    return tl.where(exists, tl.load(source + offset, exists).to(DTYPE), otherwise) * weight


@kernel()
def gather_kernel(out, features, indices, weights, stack, sizes, DTYPE: tl.constexpr, TAPS: tl.constexpr) -> None:
    block, start = list_and_start(sizes.batches * sizes.results, RESULTS)
    result = start + tl.arange(0, RESULTS)
    live = result < sizes.batches * sizes.results
    batch, place, first, count = _locate(result, stack, sizes)
    taps = ()
    for tap in tl.static_range(TAPS):
        index = _load_tap(indices, batch, place, tap, live).to(tl.int64)
        source = features.data + batch * features.batch_stride + (first + index) * features.column_stride
        weight = 1 if weights is None else tl.where(index < 0, 0, _load_tap(weights, batch, place, tap, live).to(DTYPE))
        otherwise = tl.where(index < 0, 0, float("nan")) if stack is None else 0.0
        taps += ((source, live & (index >= 0) & (index < count), otherwise, weight),)  # type: ignore[assignment]

    target = out + batch * sizes.channels * sizes.results + place
    channel = block * READ_CHANNELS
    while channel < tl.minimum((block + 1) * READ_CHANNELS, sizes.channels):
        offset = channel * features.row_stride
        total = _read_tap(taps[0], offset, DTYPE)  # type: ignore[misc]
        for tap in tl.static_range(1, TAPS):
            total += _read_tap(taps[tap], offset, DTYPE)
        tl.store(target + channel * sizes.results, total, live)
        channel += 1


@kernel()
def gather_keys_kernel(keys, factors, indices, weights, stack, sizes, TAPS: tl.constexpr) -> None:
    result = tl.program_id(0) * RESULTS + tl.arange(0, RESULTS)
    live = result < sizes.batches * sizes.results
    batch, place, first, count = _locate(result, stack, sizes)
    first_key = batch * sizes.points if stack is None else first
    for tap in tl.static_range(TAPS):
        index = _load_tap(indices, batch, place, tap, live).to(tl.int64)
        tl.store(keys + result * TAPS + tap, tl.where((index >= 0) & (index < count), first_key + index, -1), live)
        tl.store(
            factors + result * TAPS + tap, 1 if weights is None else _load_tap(weights, batch, place, tap, live), live
        )


@kernel(threads=32)
def gather_pieces_kernel(rows, runs, channels, taps) -> None:
    slot, first_channel = list_and_start(channels, SUMMED_CHANNELS)
    _key, begin, end = piece_at(runs, slot, CROWD)
    if begin < end:
        channel = first_channel + tl.arange(0, SUMMED_CHANNELS)
        sum_piece(runs, slot, begin, end, rows + channel, channels, taps, 0, channel, channels, 1)


@kernel()
def gather_backward_kernel(out, rows, runs, key_count, points, channels, taps) -> None:
    """`rows` is the gradient of each result, [results, channels], and `out` a view [B, channels, points]."""
    block, first_channel = list_and_start(channels, SUMMED_CHANNELS)
    key, channel = block * POINTS + tl.arange(0, POINTS), first_channel + tl.arange(0, SUMMED_CHANNELS)
    live, present = key < key_count, (channel < channels)[None, :]
    begin, end = tl.load(runs.bounds + key, live, 0), tl.load(runs.bounds + key + 1, live, 0)
    total = sum_of_pieces(runs, (begin,), (end,), channel, channels, CROWD)
    length = direct_length(begin, end, CROWD)
    step, steps = 0, tl.max(length)
    while step < steps:
        tap = tl.load(runs.order + begin + step, step < length, 0).to(tl.int32)
        factor = tl.load(runs.factors + tap, step < length, 0)[:, None]
        source = (rows + (tap // taps).to(tl.int64) * channels)[:, None] + channel[None, :]
        total = tl.fma(factor, tl.load(source, (factor != 0) & present, 0).to(total.dtype), total)
        step += 1
    target = out.data + key // points * out.batch_stride + key % points * out.column_stride
    tl.store(target[:, None] + channel.to(tl.int64)[None, :] * out.row_stride, total, live[:, None] & present)


def _view(tensor: Tensor | None) -> Matrices | None:
    return None if tensor is None else Matrices(tensor, *tensor.stride())


def _gather(features: Tensor, indices: Tensor, weights: Tensor | None, stack: Stack | None) -> Tensor:
    (batches, results, taps), (_, channels, points) = indices.shape, features.shape
    out = features.new_empty(batches, channels, results)
    if out.numel():
        gather_kernel.launch(
            list_grid(cdiv(channels, READ_CHANNELS.value), batches * results, RESULTS.value), out, _view(features),
            _view(indices), _view(weights), stack, Sizes(batches, results, channels, points),
            triton_dtype(features, indices if weights is None else weights), taps,
        )  # fmt: skip
    return out


def _sum_into(out: Tensor, grad: Tensor, indices: Tensor, weights: Tensor | None, stack: Stack | None) -> None:
    if not out.numel() or not grad.numel():
        out.zero_()
        return
    (batches, results, taps), (clouds, channels, points) = indices.shape, out.shape
    keys = grad.new_empty(indices.numel(), dtype=torch.int32 if clouds * points < 2**30 else torch.int64)
    factors = grad.new_empty(indices.numel(), 1, dtype=compute_dtype(grad, indices if weights is None else weights))
    gather_keys_kernel.launch(
        (cdiv(batches * results, RESULTS.value),), keys, factors, _view(indices), _view(weights), stack,
        Sizes(batches, results, channels, points), taps,
    )  # fmt: skip
    runs, slots = sorted_runs(keys, clouds * points, factors, channels, CROWD.value)
    rows = grad.transpose(1, 2).contiguous()  # a run's results are scattered, so only their channels can be adjacent
    if slots:
        gather_pieces_kernel.launch(list_grid(slots, channels, SUMMED_CHANNELS.value), rows, runs, channels, taps)
    gather_backward_kernel.launch(
        list_grid(cdiv(clouds * points, POINTS.value), channels, SUMMED_CHANNELS.value), _view(out), rows, runs,
        clouds * points, points, channels, taps,
    )  # fmt: skip


def gather_points(features: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    return _gather(features, indices, weights, None)


def gather_points_backward(grad: Tensor, indices: Tensor, weights: Tensor | None, points: int) -> Tensor:
    out = grad.new_empty(*grad.shape[:2], points)
    _sum_into(out, grad, indices, weights, None)
    return out


def gather_stacked(features: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor) -> Tensor:
    shared = features.T.expand(indices.shape[0], -1, -1)
    return _gather(shared, indices[..., None], None, stack_of(point_counts, row_counts))


def gather_stacked_backward(
    grad: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor, points: int
) -> Tensor:
    out = grad.new_empty(points, grad.shape[1])
    _sum_into(out.T[None], grad, indices[..., None], None, stack_of(point_counts, row_counts))
    return out
