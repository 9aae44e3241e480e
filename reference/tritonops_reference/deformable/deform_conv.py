"""Deformable convolution: read each tap of each output position bilinearly, then multiply by the weights.

Under MMCV's `strict` rule a sample counts only if it is finite and lies past -1. Any other reads 0 and has no slope.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonops_reference.common.types import Array, compute_type

CHUNK_VALUES = 2**19  # samples times channels that are worked on at once
SHORT_SUM = 512  # a matrix product adds up no more terms than this at a time

# The four cells around a sample, from the one above and to its left.
DOWN, RIGHT = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])


@dataclass(frozen=True)
class Samples:
    """The taps of some output positions of one image. Arrays are [positions, taps, offset groups, 4 cells or 1]."""

    row: Array  # [positions]
    column: Array
    cell: Array  # an index into `_cells`; 0 where off the map
    on_map: Array
    y_share: Array
    x_share: Array
    mask: Array
    valid: Array  # False gives NaN

    @property
    def share(self) -> Array:
        return self.y_share * self.x_share * self.on_map

    def read(self, cells: Array) -> Array:
        """[positions, taps, offset groups, 4 cells, channels], with zeros off the map."""
        if not len(cells):
            return np.zeros((*self.cell.shape, cells.shape[1]), self.mask.dtype)
        values = cells.take(self.cell, 0).astype(self.mask.dtype, copy=False)
        values[~self.on_map] = 0
        return values

    def blend(self, values: Array, groups: int) -> Array:
        """[groups, positions, taps * channels] from what `read` gave, in which it clears the cells without a share."""
        share = self.share
        values[share == 0] = 0
        blended = (np.where(self.valid, share * self.mask, np.nan)[..., None, :] @ values)[..., 0, :]
        positions, taps = blended.shape[:2]
        return blended.reshape(positions, taps, groups, -1).transpose(2, 0, 1, 3).reshape(groups, positions, -1)


@np.errstate(all="ignore")
def deform_conv2d(
    input: Array, offset: Array, weight: Array, bias: Array | None, mask: Array | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *, strict: bool = False,
) -> Array:  # fmt: skip
    dtype = compute_type(*(array for array in (input, offset, weight, bias, mask) if array is not None))
    out = np.zeros((len(input), len(weight), *offset.shape[2:]), dtype)
    if weight.size:
        matrices = _matrices(weight, input.shape[1], dtype)
        for image in range(len(input)):
            cells = _cells(input[image], offset, weight)
            for samples in _chunks(image, input, offset, weight, mask, stride, padding, dilation, dtype, strict):
                products = _product(matrices, samples.blend(samples.read(cells), len(matrices)).swapaxes(1, 2))
                out[image][:, samples.row, samples.column] = products.reshape(len(weight), -1)
    if bias is not None:
        out += bias[:, None, None]
    return out


@np.errstate(all="ignore")
def deform_conv2d_backward(
    grad: Array, input: Array, offset: Array, weight: Array, bias: Array | None, mask: Array | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], wanted: Sequence[bool],
    *, strict: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of input, offset, weight, bias and mask. Those not `wanted` have no elements."""
    dtype = compute_type(*(array for array in (input, offset, weight, bias, mask) if array is not None))
    wants_input, wants_offset, wants_weight, _, wants_mask = wanted
    images, channels, height, width = input.shape
    outputs, group_channels, kernel_height, kernel_width = weight.shape
    input_grad = np.zeros((images, height, width, channels if wants_input else 0), dtype)
    offset_grad = np.zeros(offset.shape, dtype)
    mask_grad = np.zeros((images, offset.shape[1] // 2, *offset.shape[2:]), dtype)
    weight_grad = np.zeros((outputs, kernel_height, kernel_width, group_channels))

    if weight.size:
        matrices = _matrices(weight, channels, dtype)
        groups = len(matrices)
        for image in range(images):
            cells = _cells(input[image], offset, weight)
            map_grad = np.zeros(input_grad[image].size)  # float64: a cell may sum thousands of samples
            for samples in _chunks(image, input, offset, weight, mask, stride, padding, dilation, dtype, strict):
                positions, taps, offset_groups, _ = samples.cell.shape
                here = image, slice(None), samples.row, samples.column
                upstream = grad[here].astype(dtype).reshape(positions, groups, -1).swapaxes(0, 1)
                sample_grad = _product(upstream, matrices).reshape(groups, positions, taps, -1).transpose(1, 2, 0, 3)
                sample_grad = sample_grad.reshape(positions, taps, offset_groups, -1)
                values = samples.read(cells)
                if wants_input and cells.size:
                    _spread(map_grad, samples, sample_grad)
                if wants_offset or wants_mask:
                    offset_grad[here], mask_grad[here] = _offset_and_mask_gradients(samples, values, sample_grad)
                if wants_weight:
                    products = _product(upstream.swapaxes(1, 2), samples.blend(values, groups))
                    weight_grad += products.reshape(weight_grad.shape)
            input_grad[image] = map_grad.reshape(input_grad.shape[1:])

    bias_grad = grad.sum((0, 2, 3), np.float64)
    gradients = input_grad.transpose(0, 3, 1, 2), offset_grad, weight_grad.transpose(0, 3, 1, 2), bias_grad, mask_grad
    return tuple(gradient if needed else np.empty(0) for gradient, needed in zip(gradients, wanted, strict=True))


strict_deform_conv2d = partial(deform_conv2d, strict=True)
strict_deform_conv2d_backward = partial(deform_conv2d_backward, strict=True)


def _product(first: Array, second: Array) -> Array:
    """`first @ second`. A long sum is taken in blocks, which are added in float64."""
    depth = first.shape[-1]
    if depth <= SHORT_SUM:
        return first @ second
    total = (first[..., :SHORT_SUM] @ second[..., :SHORT_SUM, :]).astype(np.float64)
    for start in range(SHORT_SUM, depth, SHORT_SUM):
        total += first[..., start : start + SHORT_SUM] @ second[..., start : start + SHORT_SUM, :]
    return total.astype(np.result_type(first, second))


def _matrices(weight: Array, channels: int, dtype: np.dtype) -> Array:
    """[groups, outputs, taps * channels]."""
    groups = channels // weight.shape[1]
    return weight.transpose(0, 2, 3, 1).astype(dtype, order="C").reshape(groups, len(weight) // groups, -1)


def _cells(image: Array, offset: Array, weight: Array) -> Array:
    """[H * W * offset groups, channels]."""
    offset_groups = offset.shape[1] // (2 * weight.shape[2] * weight.shape[3])
    return np.ascontiguousarray(image.transpose(1, 2, 0)).reshape(-1, len(image) // offset_groups)


def _chunks(
    image: int, input: Array, offset: Array, weight: Array, mask: Array | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], dtype: np.dtype, strict: bool,
) -> Iterator[Samples]:  # fmt: skip
    """The samples of one image, some output positions at a time."""
    _, channels, height, width = input.shape
    rows, columns = offset.shape[2:]
    tap_row, tap_column = np.indices(weight.shape[2:]).reshape(2, -1)
    taps = len(tap_row)
    offset_groups = offset.shape[1] // (2 * taps)
    step = max(CHUNK_VALUES // (taps * (channels + 8 * offset_groups)), 1)  # a sample's indices weigh 8 channels

    for first in range(0, rows * columns, step):
        row, column = np.divmod(np.arange(first, min(first + step, rows * columns)), columns)
        shape = len(row), offset_groups, taps, -1
        shift = offset[image, :, row, column].astype(dtype).reshape(shape).swapaxes(1, 2)
        scale = np.ones((), dtype) if mask is None else mask[image, :, row, column].reshape(shape).swapaxes(1, 2)
        finite = np.isfinite(shift[..., :1]) & np.isfinite(shift[..., 1:])
        # Whole cells are added as integers, so that the fraction keeps its precision far from the origin.
        shift = np.where(finite, shift, 0).clip(-(2**30), 2**30)
        whole = np.floor(shift)
        fraction, whole = shift - whole, whole.astype(np.int64)
        y = (row[:, None] * stride[0] - padding[0] + tap_row * dilation[0])[..., None, None] + whole[..., :1] + DOWN
        x = (column[:, None] * stride[1] - padding[1] + tap_column * dilation[1])[..., None, None]
        x = x + whole[..., 1:] + RIGHT
        on_map = finite & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        if strict:
            on_map &= ((y[..., :1] >= 0) | (fraction[..., :1] > 0)) & ((x[..., :1] >= 0) | (fraction[..., 1:] > 0))
        cell = np.where(on_map, (y * width + x) * offset_groups + np.arange(offset_groups)[:, None], 0)
        y_share = np.where(DOWN, fraction[..., :1], 1 - fraction[..., :1])
        x_share = np.where(RIGHT, fraction[..., 1:], 1 - fraction[..., 1:])
        yield Samples(row, column, cell, on_map, y_share, x_share, scale.astype(dtype), finite | strict)


def _spread(total: Array, samples: Samples, sample_grad: Array) -> None:
    """Adds each sample's gradient to its four cells in `total`, a flat [H, W, C] map."""
    channels = sample_grad.shape[-1]
    factor = samples.share * samples.mask
    for corner in range(4):
        used = samples.on_map[..., corner] & (factor[..., corner] != 0)
        target = samples.cell[used, corner, None] * channels + np.arange(channels)
        np.add.at(
            total, target.ravel(), np.multiply(sample_grad[used], factor[used, corner, None], dtype=total.dtype).ravel()
        )


def _offset_and_mask_gradients(samples: Samples, values: Array, sample_grad: Array) -> tuple[Array, Array]:
    """Each as [positions, channels]. On a whole coordinate the slope is that towards the next higher one."""
    # Cells are subtracted first, or a nearly flat map would leave only rounding.
    y_steps, x_steps = values[..., 2:, :] - values[..., :2, :], values[..., 1::2, :] - values[..., ::2, :]
    parts = (y_steps, samples.x_share[..., :2]), (x_steps, samples.y_share[..., ::2]), (values, samples.share)
    touches = samples.on_map.any(-1, keepdims=True)
    y_grad, x_grad, mask_grad = (
        np.where(touches & (share != 0), share * _product(terms, sample_grad[..., None])[..., 0], 0).sum(-1)
        for terms, share in parts
    )
    offset_grad = np.stack([y_grad, x_grad], -1) * samples.mask
    return offset_grad.swapaxes(1, 2).reshape(len(values), -1), mask_grad.swapaxes(1, 2).reshape(len(values), -1)
