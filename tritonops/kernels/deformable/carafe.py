"""CARAFE: upsampling in which each output position weighs the cells around its source with a mask of its own.

In all three kernels threads lie along the cells of the small map. Forward and the masks' gradient take four of a cell's
output positions at once, so that a value loaded serves several products. Nothing is scattered.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.outputs import empty_gradient, empty_map_gradient
from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Maps
from tritonops.kernels.roi._layout import last_axis_first

CELLS, POSITIONS = tl.constexpr(64), tl.constexpr(4)
CHANNELS, TAPS = tl.constexpr(16), tl.constexpr(8)
AT_ONCE = tl.constexpr(4)  # channels whose loads the masks' gradient waits for together
BLOCK_TERMS = tl.constexpr(128)  # channels that are summed plainly


class Sizes(NamedTuple):
    groups: Any
    channels: Any  # of a group
    height: Any  # of the small map
    width: Any
    side: Any  # of a mask
    scale: Any


class Operands(NamedTuple):
    """Contiguous, so that each is [N * groups, planes, rows, columns]."""

    first: Any
    second: Any


@triton.jit
def _own_cells(sizes, parts) -> tuple[tl.tensor, ...]:
    """This program's image and group as one number, which of `parts` it has, and its cells' rows and columns."""
    blocks = tl.cdiv(sizes.height.to(tl.int64) * sizes.width, CELLS).to(tl.int32)
    rest, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    cell = (rest % blocks).to(tl.int64) * CELLS + tl.arange(0, CELLS)[None, None, :]
    return (rest // blocks).to(tl.int64), part, (cell // sizes.width).to(tl.int32), (cell % sizes.width).to(tl.int32)


@triton.jit
def _in_large_map(y, x, position, sizes) -> tl.tensor:
    """The offset of one of the `scale ** 2` positions that a cell becomes."""
    row = y.to(tl.int64) * sizes.scale + position // sizes.scale
    return (row * sizes.width + x) * sizes.scale + position % sizes.scale


@triton.jit
def _on_map(y, x, sizes) -> tl.tensor:
    return (y >= 0) & (y < sizes.height) & (x >= 0) & (x < sizes.width)


@kernel(threads=CELLS.value)
def carafe_kernel(out, operands, sizes, DTYPE: tl.constexpr) -> None:
    features, masks = operands
    _groups, channels, height, width, side, scale = sizes
    small, rounds = height.to(tl.int64) * width, tl.cdiv(scale * scale, POSITIONS)
    large = small * scale * scale
    group, part, y, x = _own_cells(sizes, tl.cdiv(channels, CHANNELS) * rounds)
    channel = part // rounds * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    position = part % rounds * POSITIONS + tl.arange(0, POSITIONS)[None, :, None]
    target, wanted = _in_large_map(y, x, position, sizes), (y < height) & (position < scale * scale)
    planes = features + (group * channels + tl.minimum(channel, channels - 1)) * small
    masks += group * side * side * large

    total = tl.zeros((CHANNELS, POSITIONS, CELLS), DTYPE)
    down = -(side // 2)
    while down <= side // 2:
        across = -(side // 2)
        while across <= side // 2:
            reads = _on_map(y + down, x + across, sizes)
            values = tl.load(last_axis_first(planes, (y + down).to(tl.int64) * width + x + across), reads, 0)
            weights = tl.load(last_axis_first(masks, target), reads & wanted, 0)
            total = tl.fma(values.to(DTYPE), weights.to(DTYPE), total)
            masks += large
            across += 1
        down += 1
    tl.store(last_axis_first(out + (group * channels + channel) * large, target), total, wanted & (channel < channels))


@kernel(threads=CELLS.value)
def carafe_features_kernel(result, operands, sizes, DTYPE: tl.constexpr) -> None:
    """A cell gathers from the positions whose masks cover it."""
    grad, masks = operands
    groups, channels, height, width, side, scale = sizes
    large = height.to(tl.int64) * width * scale * scale
    group, part, y, x = _own_cells(sizes, tl.cdiv(channels, CHANNELS))
    channel = part * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    planes = grad + (group * channels + tl.minimum(channel, channels - 1)) * large
    masks += group * side * side * large

    total = tl.zeros((CHANNELS, 1, CELLS), DTYPE)
    tap = 0
    while tap < side * side:
        source_y, source_x = y - tap // side + side // 2, x - tap % side + side // 2
        reads, sums = _on_map(source_y, source_x, sizes), tl.zeros_like(total)
        position = tl.full((), 0, tl.int32)
        while position < scale * scale:
            for _ in tl.static_range(POSITIONS):
                source, counts = _in_large_map(source_y, source_x, position, sizes), reads & (position < scale * scale)
                upstream = tl.load(last_axis_first(planes, source), counts, 0)
                sums = tl.fma(upstream.to(DTYPE), tl.load(masks + source, counts, 0).to(DTYPE), sums)
                position += 1
        total += sums
        masks += large
        tap += 1
    out = (
        result.data
        + group // groups * result.image_stride
        + (group % groups * channels + channel) * result.channel_stride
    )
    cell = y.to(tl.int64) * result.y_stride + x.to(tl.int64) * result.x_stride
    tl.store(last_axis_first(out, cell), total, (y < height) & (channel < channels))


@kernel(threads=CELLS.value)
def carafe_masks_kernel(out, operands, sizes, DTYPE: tl.constexpr) -> None:
    grad, features = operands
    _groups, channels, height, width, side, scale = sizes
    small, rounds = height.to(tl.int64) * width, tl.cdiv(scale * scale, POSITIONS)
    large = small * scale * scale
    group, part, y, x = _own_cells(sizes, tl.cdiv(side * side, TAPS) * rounds)
    tap = part // rounds * TAPS + tl.arange(0, TAPS)[:, None, None]
    position = part % rounds * POSITIONS + tl.arange(0, POSITIONS)[None, :, None]
    target, wanted = _in_large_map(y, x, position, sizes), (y < height) & (position < scale * scale)
    source_y, source_x = y + tap // side - side // 2, x + tap % side - side // 2
    source, reads = source_y.to(tl.int64) * width + source_x, _on_map(source_y, source_x, sizes) & (tap < side * side)
    features, grad = features + group * channels * small, grad + group * channels * large

    total = tl.zeros((TAPS, POSITIONS, CELLS), DTYPE)
    channel = tl.full((), 0, tl.int32)
    while channel < channels:
        sums, stop = tl.zeros_like(total), tl.minimum(channel + BLOCK_TERMS, channels)
        while channel < stop:
            for _ in tl.static_range(AT_ONCE):
                values = tl.load(last_axis_first(features, source), reads, 0)
                upstream = tl.load(last_axis_first(grad, target), wanted, 0)
                sums = tl.where(channel < stop, tl.fma(values.to(DTYPE), upstream.to(DTYPE), sums), sums)
                # Past the end, the last is read again. A fixed step would also cost registers, a pointer for each load.
                channel += 1
                features += tl.where(channel < channels, small, 0)
                grad += tl.where(channel < channels, large, 0)
        total += sums
    out += (group * side * side + tap) * large
    tl.store(last_axis_first(out, target), tl.where(reads, total, 0), wanted & (tap < side * side))


def _sizes(features: Tensor, side: int, groups: int, scale: int) -> tuple[Sizes, int]:
    """With the number of programs for each part of the work."""
    images, channels, height, width = features.shape
    programs = images * groups * cdiv(height * width, CELLS.value)
    return Sizes(groups, channels // groups, height, width, side, scale), programs


def carafe(features: Tensor, masks: Tensor, side: int, groups: int, scale: int) -> Tensor:
    out = features.new_empty(*features.shape[:2], *masks.shape[2:])
    if out.numel():
        sizes, programs = _sizes(features, side, groups, scale)
        carafe_kernel.launch(
            (programs * cdiv(sizes.channels, CHANNELS.value) * cdiv(scale * scale, POSITIONS.value),), out,
            Operands(features.contiguous(), masks.contiguous()), sizes, triton_dtype(features, masks),
        )  # fmt: skip
    return out


def carafe_backward(
    grad: Tensor, features: Tensor, masks: Tensor, side: int, groups: int, scale: int, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    features_grad, masks_grad = empty_map_gradient(features, wanted[0]), empty_gradient(masks, wanted[1])
    (sizes, programs), dtype, grad = (
        _sizes(features, side, groups, scale),
        triton_dtype(features, masks),
        grad.contiguous(),
    )
    if features_grad.numel():
        carafe_features_kernel.launch(
            (programs * cdiv(sizes.channels, CHANNELS.value),), Maps(features_grad, *features_grad.stride()),
            Operands(grad, masks.contiguous()), sizes, dtype,
        )  # fmt: skip
    if masks_grad.numel():
        carafe_masks_kernel.launch(
            (programs * cdiv(side * side, TAPS.value) * cdiv(scale * scale, POSITIONS.value),), masks_grad,
            Operands(grad, features.contiguous()), sizes, dtype,
        )  # fmt: skip
    return features_grad, masks_grad
