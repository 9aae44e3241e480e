"""Deformable convolution, a tile of the output at a time: kernels take the samples, and torch multiplies the matrices.

The map's gradient sorts the samples by where they fell and gathers them, so it needs no atomics and always repeats.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._deform_samples import deform_gather_kernel, deform_sample_kernel, deform_slope_kernel
from tritonops.kernels._lists import list_grid
from tritonops.kernels._math import cdiv
from tritonops.ops.deform_conv import Gradients, empty_gradients, empty_output, group_count

TILE_VALUES = 2**25  # the size of a tile's work buffers
NOTES_PER_SAMPLE = 16  # the values that backward keeps about each sample, its sort included

SAMPLES, CHANNELS = 32, 32
GATHER_CELLS, GATHER_CHANNELS = 16, 64

Tile = tuple[slice, slice, slice, slice]  # an index into the output, the offsets or the mask


class _Convolution:
    """One call's tensors and sizes, and the steps that it takes on a tile."""

    def __init__(
        self, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
        stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    ) -> None:  # fmt: skip
        self.input, self.offset, self.mask = input, offset, mask
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.dtype = compute_dtype(*(tensor for tensor in (input, offset, weight, bias, mask) if tensor is not None))
        self.outputs, self.group_channels, *self.kernel_size = weight.shape
        self.channels, self.taps = input.shape[1], weight.shape[2] * weight.shape[3]
        self.groups, self.offset_groups = group_count(self.channels, weight), offset.shape[1] // (2 * self.taps)
        self.offset_channels = self.channels // self.offset_groups
        self.matrices = self.widened(weight.permute(0, 2, 3, 1)).view(self.groups, self.outputs // self.groups, -1)

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype, memory_format=torch.contiguous_format).contiguous()

    def batches(self) -> Iterator[tuple[slice, Tensor, list[Tile]]]:
        """Runs of images, each with its dense [N, H, W, C] map and its tiles. Only a large image has several tiles."""
        images, _, rows, columns = self.offset.shape
        per_position = self.taps * (self.channels + NOTES_PER_SAMPLE * self.offset_groups) + self.outputs
        positions = TILE_VALUES // per_position
        across, down = _even_step(columns, positions), _even_step(rows, positions // columns)
        per_image = max(per_position * rows * columns, self.input.numel() // images)
        step = _even_step(images, TILE_VALUES // per_image)
        for first in range(0, images, step):
            batch = slice(first, first + step)
            corners = itertools.product(range(0, rows, down), range(0, columns, across))
            tiles = [(batch, slice(None), slice(y, y + down), slice(x, x + across)) for y, x in corners]
            yield batch, self.input[batch].permute(0, 2, 3, 1).contiguous(), tiles

    def patches(self, features: Tensor, tile: Tile) -> Tensor:
        """[groups, positions, taps * channels]."""
        count, geometry = self._geometry(features, tile)
        patches = self.matrices.new_empty(self.groups, count // self.taps, self.taps * self.group_channels)
        deform_sample_kernel[list_grid(self.offset_groups, count, SAMPLES)](patches, *geometry, SAMPLES, CHANNELS)
        return patches

    def propagate(self, upstream: Tensor, features: Tensor, tile: Tile, map_grad: Tensor | None) -> Tensor:
        """Adds to `map_grad`, and returns the slopes in y, x and mask: [N, offset groups, taps, 3, rows, columns]."""
        patch_grad = torch.bmm(upstream.mT, self.matrices).contiguous()
        count, geometry = self._geometry(features, tile)
        images, height, width, _ = features.shape
        squares = self.offset_groups * images * (height + 1) * (width + 1)
        slopes = patch_grad.new_empty(3, self.offset_groups, images, *self.offset[tile].shape[2:], self.taps)
        keys = patch_grad.new_empty(self.offset_groups * count, dtype=torch.int32 if squares < 2**30 else torch.int64)
        factors = patch_grad.new_empty(len(keys), 4)
        deform_slope_kernel[list_grid(self.offset_groups, count, SAMPLES)](
            patch_grad, slopes, keys, factors, *geometry, SAMPLES, CHANNELS
        )
        if map_grad is not None and map_grad.numel():
            keys, order = keys.sort(stable=True)
            every_key = torch.arange(squares + 1, dtype=keys.dtype, device=keys.device)
            starts = torch.searchsorted(keys, every_key, out_int32=True)
            cells = images * height * width
            parts = self.offset_groups * cdiv(self.offset_channels, GATHER_CHANNELS)
            deform_gather_kernel[list_grid(parts, cells, GATHER_CELLS)](
                map_grad, patch_grad, order, starts, factors, cells,
                count, *features.shape, self.group_channels, self.offset_channels, GATHER_CELLS, GATHER_CHANNELS,
            )  # fmt: skip
        return slopes.permute(2, 1, 5, 0, 3, 4)

    def _geometry(self, features: Tensor, tile: Tile) -> tuple[int, tuple[Any, ...]]:
        """The tile's number of samples in each offset group, and the kernel arguments that locate them."""
        offset, mask = self.offset[tile], None if self.mask is None else self.mask[tile]
        images, _, rows, columns = offset.shape
        count = images * rows * columns * self.taps
        top, left = (tile[2 + axis].start * self.stride[axis] - self.padding[axis] for axis in range(2))
        return count, (
            features, offset, *offset.stride(), mask, *((0, 0, 0, 0) if mask is None else mask.stride()),
            rows, columns, *self.kernel_size, top, left, *self.stride, *self.dilation,
            count, *features.shape, self.group_channels, self.offset_channels,
        )  # fmt: skip


def _even_step(length: int, limit: int) -> int:
    """The length of the fewest, nearly equal, pieces of at most `limit`, or 1."""
    return cdiv(length, cdiv(length, max(limit, 1)))


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    out = empty_output(input, offset, weight)
    if not (out.numel() and weight.numel()):
        return out.zero_() if bias is None else out.copy_(bias[:, None, None])
    convolution = _Convolution(input, offset, weight, bias, mask, stride, padding, dilation)
    with torch.autocast(input.device.type, enabled=False):
        for _, features, tiles in convolution.batches():
            for tile in tiles:
                target = out[tile].transpose(0, 1)
                products = torch.bmm(convolution.matrices, convolution.patches(features, tile).mT).view(target.shape)
                if bias is None:
                    target.copy_(products)
                else:
                    torch.add(products, bias[:, None, None, None], out=target)
    return out


def deform_conv2d_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], wanted: Sequence[bool],
) -> Gradients:  # fmt: skip
    gradients = empty_gradients((input, offset, weight, bias, mask), wanted)
    input_grad, offset_grad, weight_grad, bias_grad, mask_grad = gradients
    wants_input, wants_offset, wants_weight, wants_bias, wants_mask = wanted
    if wants_bias:
        bias_grad.copy_(grad.sum((0, 2, 3), dtype=compute_dtype(grad, bias_grad)))
    if not (grad.numel() and weight.numel()):
        for gradient in (input_grad, offset_grad, weight_grad, mask_grad):
            gradient.zero_()
        return gradients

    convolution = _Convolution(input, offset, weight, bias, mask, stride, padding, dilation)
    matrix_grad = torch.zeros_like(convolution.matrices) if wants_weight else None
    with torch.autocast(input.device.type, enabled=False):
        for batch, features, tiles in convolution.batches():
            map_grad = features.new_zeros(features.shape, dtype=convolution.dtype) if wants_input else None
            for tile in tiles:
                upstream = convolution.widened(grad[tile].transpose(0, 1)).view(*convolution.matrices.shape[:2], -1)
                if matrix_grad is not None:
                    matrix_grad.baddbmm_(upstream, convolution.patches(features, tile))
                if wants_input or wants_offset or wants_mask:
                    slopes = convolution.propagate(upstream, features, tile, map_grad)
                    if wants_offset:
                        offset_grad[tile].unflatten(1, (*slopes.shape[1:3], 2)).copy_(slopes[:, :, :, :2])
                    if wants_mask:
                        mask_grad[tile].unflatten(1, slopes.shape[1:3]).copy_(slopes[:, :, :, 2])
            if map_grad is not None:
                input_grad[batch] = map_grad.permute(0, 3, 1, 2)
    if matrix_grad is not None:
        weight_grad.copy_(matrix_grad.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2))
    return gradients
