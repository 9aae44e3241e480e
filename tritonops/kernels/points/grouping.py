"""Reads the features of points by index, one point for each result or a weighted sum of several taps.

Backward sorts the taps by their point, and each point sums its run, in `_row_sums.py`. Stacked clouds are one
cloud, which every row of indices reads as a batch of its own.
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
from tritonops.kernels.points._clouds import Stack, cloud_of_rows, stack_of
from tritonops.kernels.points._row_sums import sum_rows

LANES, STEPS = tl.constexpr(512), tl.constexpr(8)  # of a program that reads
ROW_WIDTH = 32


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
def _read_tap(tap, offset, present, DTYPE: tl.constexpr) -> tl.tensor:
    source, exists, otherwise, weight = tap
    return tl.where(exists, tl.load(source + offset, exists & present).to(DTYPE), otherwise) * weight


@kernel()
def gather_kernel(
    out, features, indices, weights, stack, sizes, DTYPE: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Each result has WIDTH lanes, for as many channels at each step."""
    block, start = list_and_start(sizes.batches * sizes.results, LANES // WIDTH)
    result, own_channel = start + tl.arange(0, LANES) // WIDTH, tl.arange(0, LANES) % WIDTH
    live = result < sizes.batches * sizes.results
    batch, place, first, count = _locate(result, stack, sizes)
    taps = ()
    for tap in tl.static_range(TAPS):
        index = _load_tap(indices, batch, place, tap, live).to(tl.int64)
        source = features.data + batch * features.batch_stride + (first + index) * features.column_stride
        weight = 1 if weights is None else tl.where(index < 0, 0, _load_tap(weights, batch, place, tap, live).to(DTYPE))
        otherwise = tl.where(index < 0, 0, float("nan")) if stack is None else 0.0
        taps += ((source, live & (index >= 0) & (index < count), otherwise, weight),)  # type: ignore[assignment]

    target = out.data + batch * out.batch_stride + place * out.column_stride
    first_channel = block * (STEPS * WIDTH)
    while first_channel < tl.minimum((block + 1) * (STEPS * WIDTH), sizes.channels):
        channel = first_channel if WIDTH == 1 else first_channel + own_channel
        offset, present = channel * features.row_stride, live if WIDTH == 1 else live & (channel < sizes.channels)
        total = _read_tap(taps[0], offset, present, DTYPE)  # type: ignore[misc]
        for tap in tl.static_range(1, TAPS):
            total += _read_tap(taps[tap], offset, present, DTYPE)
        tl.store(target + channel * out.row_stride, total, present)
        first_channel += WIDTH


@kernel()
def gather_keys_kernel(keys, factors, indices, weights, stack, sizes, TAPS: tl.constexpr) -> None:
    """A tap that reads no point gets a factor of 0, and a key of its own batch."""
    result = tl.program_id(0) * LANES + tl.arange(0, LANES)
    live = result < sizes.batches * sizes.results
    batch, place, first, count = _locate(result, stack, sizes)
    first_key = batch * sizes.points if stack is None else 0
    for tap in tl.static_range(TAPS):
        index = _load_tap(indices, batch, place, tap, live).to(tl.int64)
        exists = (index >= 0) & (index < count)
        factor = exists.to(tl.int32) if weights is None else _load_tap(weights, batch, place, tap, live & exists)
        tl.store(keys + result * TAPS + tap, first_key + tl.where(exists, first + index, 0), live)
        tl.store(factors + result * TAPS + tap, factor, live)


def _view(tensor: Tensor | None) -> Matrices | None:
    return None if tensor is None else Matrices(tensor, *tensor.stride())


def _gather_into(
    out: Tensor, features: Tensor, indices: Tensor, weights: Tensor | None, stack: Stack | None, width: int = 1
) -> Tensor:
    (batches, results, taps), (_, channels, points) = indices.shape, features.shape
    if out.numel():
        gather_kernel.launch(
            list_grid(cdiv(channels, STEPS.value * width), batches * results, LANES.value // width), _view(out),
            _view(features), _view(indices), _view(weights), stack, Sizes(batches, results, channels, points),
            triton_dtype(features, indices if weights is None else weights), taps, width,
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
        (cdiv(batches * results, LANES.value),), keys, factors, _view(indices), _view(weights), stack,
        Sizes(batches, results, channels, points), taps,
    )  # fmt: skip
    sum_rows(out, grad.mT, keys, factors, taps, by_cloud=True)


def gather_points(features: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    return _gather_into(features.new_empty(*features.shape[:2], indices.shape[1]), features, indices, weights, None)


def gather_points_backward(grad: Tensor, indices: Tensor, weights: Tensor | None, points: int) -> Tensor:
    out = grad.new_empty(*grad.shape[:2], points)
    _sum_into(out, grad, indices, weights, None)
    return out


def gather_stacked(features: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor) -> Tensor:
    shared = features.T.expand(indices.shape[0], -1, -1)
    out = features.new_empty(*shared.shape[:2], indices.shape[1])
    return _gather_into(out, shared, indices[..., None], None, stack_of(point_counts, row_counts))


def gather_stacked_backward(
    grad: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor, points: int
) -> Tensor:
    out = grad.new_empty(points, grad.shape[1])
    _sum_into(out.T[None], grad, indices[..., None], None, stack_of(point_counts, row_counts))
    return out


def interpolate_rows(features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    out = features.new_empty(indices.shape[0], features.shape[1])
    _gather_into(out.T[None], features.T[None], indices[None], weights[None], None, ROW_WIDTH)
    return out


def interpolate_rows_backward(grad: Tensor, indices: Tensor, weights: Tensor, points: int) -> Tensor:
    out = grad.new_empty(points, grad.shape[1])
    _sum_into(out.T[None], grad.T[None], indices[None], weights[None], None)
    return out
