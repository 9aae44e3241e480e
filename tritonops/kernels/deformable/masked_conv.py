"""Convolution at chosen positions only, with no host sync.

The grid has room for every position, and programs past the number chosen leave at once. Those that stay are too few to
fill a device, so each takes a part of the sum. A second launch adds the parts in order, and writes the zeros.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Maps, Vector

POSITIONS, OUTPUTS = tl.constexpr(64), tl.constexpr(32)  # of a program that multiplies
PART_CHANNELS = 32  # the fewest in a part
PART_VALUES = 2**25  # the most in all parts, unless one is larger
WRITTEN_POSITIONS, WRITTEN_OUTPUTS = tl.constexpr(128), tl.constexpr(8)


class Sizes(NamedTuple):
    channels: Any
    height: Any
    width: Any
    outputs: Any
    kernel_height: Any
    kernel_width: Any
    top: Any  # padding
    left: Any
    rows: Any  # of the result
    columns: Any
    positions: Any  # of all images
    parts: Any
    part_channels: Any


@triton.jit
def _chosen(ranks, rank, positions) -> tl.tensor:
    """The first position by which more than `rank` have been chosen."""
    low, length = tl.zeros_like(rank), positions
    while length > 1:
        half = length // 2
        low += tl.where(tl.load(ranks + low + half - 1) <= rank, half, 0)
        length -= half
    return low


@kernel()
def masked_products_kernel(sums, ranks, features, weight, sizes, DEPTH: tl.constexpr) -> None:
    """`sums` is [parts, outputs, positions], with the chosen ones first. `ranks` counts those up to each position."""
    DTYPE: tl.constexpr = sums.dtype.element_ty
    blocks = tl.cdiv(sizes.outputs, OUTPUTS)
    rest, part = tl.program_id(0) // sizes.parts, tl.program_id(0) % sizes.parts
    first, chosen = rest // blocks * POSITIONS, tl.load(ranks + sizes.positions - 1)
    if first >= chosen:
        return
    rank, output = first + tl.arange(0, POSITIONS), (rest % blocks).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    position = _chosen(ranks, rank, sizes.positions)
    line = position // sizes.columns
    top, left = line % sizes.rows - sizes.top, position % sizes.columns - sizes.left
    images = features.data + (line // sizes.rows).to(tl.int64) * features.image_stride
    filters = weight.data + tl.minimum(output, sizes.outputs - 1) * weight.image_stride

    total = tl.zeros((OUTPUTS, POSITIONS), DTYPE)
    start = part * sizes.part_channels
    stop = tl.minimum(start + sizes.part_channels, sizes.channels)
    while start < stop:
        channel = start.to(tl.int64) + tl.arange(0, DEPTH)
        block, tap = tl.zeros_like(total), tl.full((), 0, tl.int32)
        while tap < sizes.kernel_height * sizes.kernel_width:
            down, across = (tap // sizes.kernel_width).to(tl.int64), (tap % sizes.kernel_width).to(tl.int64)
            y, x = top + down, left + across
            on_map = (y >= 0) & (y < sizes.height) & (x >= 0) & (x < sizes.width)
            cells = (images + y * features.y_stride + x * features.x_stride)[None, :]
            values = tl.load(
                cells + channel[:, None] * features.channel_stride, on_map[None, :] & (channel < stop)[:, None], 0
            )
            taps = (filters + down * weight.y_stride + across * weight.x_stride)[:, None]
            weights = tl.load(taps + channel[None, :] * weight.channel_stride, (channel < stop)[None, :], 0)
            if DEPTH == 1:
                block = tl.fma(weights.to(DTYPE), values.to(DTYPE), block)
            else:
                block = tl.dot(weights.to(DTYPE), values.to(DTYPE), block, input_precision="ieee")
            tap += 1
        total += block
        start += DEPTH
    sums += (part.to(tl.int64) * sizes.outputs + output[:, None]) * sizes.positions + rank[None, :]
    tl.store(sums, total, (output < sizes.outputs)[:, None] & (rank < chosen)[None, :])


@kernel()
def masked_output_kernel(out, sums, ranks, bias, sizes) -> None:
    block, start = list_and_start(sizes.positions, WRITTEN_POSITIONS)
    output = block * WRITTEN_OUTPUTS + tl.arange(0, WRITTEN_OUTPUTS)[:, None]
    position = start + tl.arange(0, WRITTEN_POSITIONS)
    exists = position < sizes.positions
    rank = tl.load(ranks + position - 1, exists & (position > 0), 0)
    chosen = (tl.load(ranks + position, exists, 0) > rank)[None, :] & (output < sizes.outputs)
    total = tl.zeros((WRITTEN_OUTPUTS, WRITTEN_POSITIONS), sums.dtype.element_ty)
    part = tl.full((), 0, tl.int64)
    while part < sizes.parts:
        total += tl.load(sums + (part * sizes.outputs + output) * sizes.positions + rank[None, :], chosen, 0)
        part += 1
    if bias is not None:
        total += tl.load(bias.data + output * bias.stride, output < sizes.outputs).to(total.dtype)
    plane = sizes.rows * sizes.columns
    out += ((position // plane).to(tl.int64)[None, :] * sizes.outputs + output) * plane + (position % plane)[None, :]
    tl.store(out, tl.where(chosen, total, 0), exists[None, :] & (output < sizes.outputs))


def masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> Tensor:
    (images, rows, columns), (outputs, channels, kernel_height, kernel_width) = mask.shape, weight.shape
    out = features.new_empty(images, outputs, rows, columns)
    if not out.numel():
        return out
    dtype = compute_dtype(features, weight, weight if bias is None else bias)
    part_channels = PART_CHANNELS * max(cdiv(channels, PART_CHANNELS * max(PART_VALUES // out.numel(), 1)), 1)
    sizes = Sizes(
        channels, features.shape[2], features.shape[3], outputs, kernel_height, kernel_width, padding[0], padding[1],
        rows, columns, mask.numel(), max(cdiv(channels, part_channels), 1), part_channels,
    )  # fmt: skip
    ranks = (mask > 0).flatten().cumsum(0, dtype=torch.int32)
    sums = out.new_empty(sizes.parts, outputs, sizes.positions, dtype=dtype)
    masked_products_kernel.launch(
        (cdiv(sizes.positions, POSITIONS.value) * cdiv(outputs, OUTPUTS.value) * sizes.parts,), sums, ranks,
        Maps(features, *features.stride()), Maps(weight, *weight.stride()), sizes,
        1 if dtype == torch.float64 else 16,  # not every target has a `tl.dot` in float64
    )  # fmt: skip
    masked_output_kernel.launch(
        list_grid(cdiv(outputs, WRITTEN_OUTPUTS.value), sizes.positions, WRITTEN_POSITIONS.value), out, sums, ranks,
        None if bias is None else Vector(bias, *bias.stride()), sizes,
    )  # fmt: skip
    return out
