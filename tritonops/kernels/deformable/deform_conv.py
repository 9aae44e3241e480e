"""Deformable convolution, a tile of the output at a time: kernels take the samples, and torch multiplies the matrices.

The map's gradient sorts the samples by where they fell and gathers them, so it needs no atomics and always repeats.

Half maps and weights are multiplied in their type and summed in float32. A sample has more bits than that type, so it
enters as two parts, each of which meets the same weight: the result is that of float32, rounded once.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.lists import list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps
from tritonops.kernels.deformable._deform_conv_gather import add_gathered
from tritonops.kernels.deformable._deform_conv_samples import Sizes, Window, deform_sample_kernel, deform_slope_kernel
from tritonops.kernels.deformable._products import DEPTH, has_half_products, multiply
from tritonops.kernels.deformable.outputs import (
    DeformConvGradients,
    empty_deform_conv_gradients,
    empty_deform_conv_output,
    group_count,
)

TILE_VALUES = 2**25  # the size of a tile's work buffers
NOTES_PER_SAMPLE = 16  # the values that backward keeps about each sample, its sort included

Tile = tuple[slice, slice, slice, slice]  # an index into the output, the offsets or the mask


class _Convolution:
    """One call's tensors and sizes, and the steps that it takes on a tile."""

    def __init__(
        self, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
        stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], strict: bool,
    ) -> None:  # fmt: skip
        self.input, self.offset, self.mask = input, offset, mask
        self.stride, self.padding, self.dilation, self.strict = stride, padding, dilation, strict
        self.dtype = compute_dtype(*[tensor for tensor in (input, offset, weight, bias, mask) if tensor is not None])
        self.outputs, self.group_channels, *self.kernel_size = weight.shape
        self.channels, self.taps = input.shape[1], weight.shape[2] * weight.shape[3]
        self.groups, self.offset_groups = group_count(self.channels, weight), offset.shape[1] // (2 * self.taps)
        self.offset_channels = self.channels // self.offset_groups
        half = self.dtype == torch.float32 and input.dtype == weight.dtype and has_half_products(weight)
        self.operand_dtype, self.parts = (weight.dtype, 2) if half else (self.dtype, 1)
        self.weight, self.settings = weight, tuning()

    def operand(self, tensor: Tensor) -> Tensor:
        """A tensor that starts with the output channels, as a matrix for each group."""
        dense = tensor.to(self.operand_dtype, memory_format=torch.contiguous_format).contiguous()
        return dense.view(self.groups, self.outputs // self.groups, -1)

    def matrices(self, parts: int) -> Tensor:
        """[groups, outputs, taps * parts * channels]."""
        return self.operand(self.weight.permute(0, 2, 3, 1).unsqueeze(3).expand(-1, -1, -1, parts, -1))

    def batches(self) -> Iterator[tuple[slice, Tensor, list[Tile]]]:
        """Runs of images, each with its dense [N, H, W, C] map and its tiles. Only a large image has several tiles."""
        images, _, rows, columns = self.offset.shape
        per_position = self.taps * (self.channels + NOTES_PER_SAMPLE * self.offset_groups) + self.outputs
        if self.operand_dtype == torch.float32:  # the blocks of a long product
            per_position += self.weight.numel() // DEPTH
        positions = TILE_VALUES // per_position
        across, down = _even_step(columns, positions), _even_step(rows, positions // columns)
        per_image = max(per_position * rows * columns, self.input.numel() // images)
        step = _even_step(images, TILE_VALUES // per_image)
        for first in range(0, images, step):
            batch = slice(first, first + step)
            corners = itertools.product(range(0, rows, down), range(0, columns, across))
            tiles = [(batch, slice(None), slice(y, y + down), slice(x, x + across)) for y, x in corners]
            yield batch, self.input[batch].permute(0, 2, 3, 1).contiguous(), tiles

    def patches(self, features: Tensor, tile: Tile) -> tuple[Tensor, Tensor | None]:
        """[groups, positions, taps * parts * channels], and the number that they have been divided by, if any."""
        grid, _, sizes, sampling = self._sampling(features, tile)
        depth = self.taps * self.parts * self.group_channels
        patches = features.new_empty(self.groups, sizes.samples // self.taps, depth, dtype=self.operand_dtype)
        may_overflow = self.mask is not None and self.operand_dtype == torch.float16
        headroom = features.new_ones(1, dtype=torch.float32) if may_overflow else None
        for again in range(1 + may_overflow):
            deform_sample_kernel.launch(grid, patches, headroom, again, *sampling)
        return patches, headroom

    def propagate(self, patch_grad: Tensor, features: Tensor, tile: Tile, map_grad: Tensor | None) -> Tensor:
        """Adds to `map_grad`, and returns the slopes in y, x and mask: [N, offset groups, taps, 3, rows, columns]."""
        grid, window, sizes, sampling = self._sampling(features, tile)
        samples = self.offset_groups * sizes.samples
        squares = self.offset_groups * sizes.images * (sizes.height + 1) * (sizes.width + 1)
        slopes = patch_grad.new_empty(3, self.offset_groups, sizes.images, window.rows, window.columns, self.taps)
        keys = patch_grad.new_empty(samples, dtype=torch.int32 if squares < 2**30 else torch.int64)
        factors = patch_grad.new_empty(samples, 4)
        deform_slope_kernel.launch(grid, patch_grad, slopes, keys, factors, *sampling)
        if map_grad is not None and map_grad.numel():
            add_gathered(map_grad, patch_grad, keys, factors, sizes)
        return slopes.permute(2, 1, 5, 0, 3, 4)

    def _sampling(self, features: Tensor, tile: Tile) -> tuple[tuple[int], Window, Sizes, tuple[Any, ...]]:
        """For a kernel that visits the tile's samples: its grid, the geometry, and all its last arguments."""
        offset, mask = self.offset[tile], None if self.mask is None else self.mask[tile]
        images, _, rows, columns = offset.shape
        top, left = tile[2].start * self.stride[0] - self.padding[0], tile[3].start * self.stride[1] - self.padding[1]
        window = Window(rows, columns, int(self.strict), top, left, *self.kernel_size, *self.stride, *self.dilation)
        sizes = Sizes(images * rows * columns * self.taps, self.group_channels, self.offset_channels, *features.shape)
        block = self.settings.deform_conv2d_samples
        return list_grid(self.offset_groups, sizes.samples, block), window, sizes, (
            features, Maps(offset, *offset.stride()), None if mask is None else Maps(mask, *mask.stride()),
            window, sizes, block, self.settings.deform_conv2d_channels,
        )  # fmt: skip


def _restored(products: Tensor, headroom: Tensor | None) -> Tensor:
    return products if headroom is None else products.mul_(headroom)


def _even_step(length: int, limit: int) -> int:
    """The length of the fewest, nearly equal, pieces of at most `limit`, or 1."""
    return cdiv(length, cdiv(length, max(limit, 1)))


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *, strict: bool = False,
) -> Tensor:  # fmt: skip
    out = empty_deform_conv_output(input, offset, weight)
    if not (out.numel() and weight.numel()):
        return out.zero_() if bias is None else out.copy_(bias[:, None, None])
    convolution = _Convolution(input, offset, weight, bias, mask, stride, padding, dilation, strict)
    matrices = convolution.matrices(convolution.parts)
    with torch.autocast(input.device.type, enabled=False):
        for _, features, tiles in convolution.batches():
            for tile in tiles:
                target = out[tile].transpose(0, 1)
                patches, headroom = convolution.patches(features, tile)
                products = _restored(multiply(matrices, patches.mT), headroom).view(target.shape)
                del patches  # before the next tile's are made
                if bias is None:
                    target.copy_(products)
                else:
                    torch.add(products, bias[:, None, None, None], out=target)
    return out


def deform_conv2d_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], wanted: Sequence[bool],
    *, strict: bool = False,
) -> DeformConvGradients:  # fmt: skip
    gradients = empty_deform_conv_gradients((input, offset, weight, bias, mask), wanted)
    input_grad, offset_grad, weight_grad, bias_grad, mask_grad = gradients
    wants_input, wants_offset, wants_weight, wants_bias, wants_mask = wanted
    if wants_bias:
        bias_grad.copy_(grad.sum((0, 2, 3), dtype=compute_dtype(grad, bias_grad)))
    if not (grad.numel() and weight.numel()):
        for gradient in (input_grad, offset_grad, weight_grad, mask_grad):
            gradient.zero_()
        return gradients

    convolution = _Convolution(input, offset, weight, bias, mask, stride, padding, dilation, strict)
    matrices = convolution.matrices(1) if wants_input or wants_offset or wants_mask else None
    matrix_grad = None
    with torch.autocast(input.device.type, enabled=False):
        for batch, features, tiles in convolution.batches():
            map_grad = features.new_zeros(features.shape, dtype=convolution.dtype) if wants_input else None
            for tile in tiles:
                upstream = convolution.operand(grad[tile].transpose(0, 1))
                if wants_weight:
                    patches, headroom = convolution.patches(features, tile)
                    products = _restored(multiply(upstream, patches), headroom)
                    del patches  # before the next buffer of its size is made
                    matrix_grad = products if matrix_grad is None else matrix_grad.add_(products)
                if matrices is not None:
                    slopes = convolution.propagate(
                        multiply(upstream.mT, matrices).contiguous(), features, tile, map_grad
                    )
                    if wants_offset:
                        offset_grad[tile].unflatten(1, (*slopes.shape[1:3], 2)).copy_(slopes[:, :, :, :2])
                    if wants_mask:
                        mask_grad[tile].unflatten(1, slopes.shape[1:3]).copy_(slopes[:, :, :, 2])
            if map_grad is not None:
                input_grad[batch] = map_grad.permute(0, 3, 1, 2)
    if matrix_grad is not None:
        parts = matrix_grad.view(convolution.outputs, *convolution.kernel_size, convolution.parts, -1)
        weight_grad.copy_((parts.sum(3) if convolution.parts > 1 else parts.squeeze(3)).permute(0, 3, 1, 2))
    return gradients


strict_deform_conv2d = partial(deform_conv2d, strict=True)
strict_deform_conv2d_backward = partial(deform_conv2d_backward, strict=True)
