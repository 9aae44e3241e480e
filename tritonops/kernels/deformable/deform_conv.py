"""Deformable convolution, a tile of the output at a time: kernels take the samples, and torch multiplies the matrices.

The map's gradient sorts the samples by where they fell and gathers them, so it needs no atomics and always repeats.

Half maps and weights are multiplied in their type and summed in float32. A sample has more bits than that type, so it
enters as two parts, each of which meets the same weight: the result is that of float32, rounded once.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.lists import list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps
from tritonops.kernels.deformable._deform_conv_gather import gather_map_gradient
from tritonops.kernels.deformable._deform_conv_samples import Sizes, Window, deform_patches_kernel, deform_slope_kernel
from tritonops.kernels.deformable._products import DEPTH, has_half_products, multiply
from tritonops.kernels.deformable.outputs import (
    DeformConvGradients,
    empty_deform_conv_gradients,
    empty_deform_conv_output,
    group_count,
)

TILE_VALUES = 2**25  # the size of a tile's work buffers
NOTES_PER_SAMPLE = 16  # the values that backward keeps about each sample, its sort included

Tile = tuple[slice, slice, slice, slice] | None  # an index into the output, the offsets or the mask; None is all of it


class _Visit(NamedTuple):
    """What a kernel needs to visit a tile's samples."""

    grid: tuple[int]
    sizes: Sizes
    arguments: tuple[Any, ...]  # its last ones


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
        if tensor.dtype != self.operand_dtype:
            tensor = tensor.to(self.operand_dtype, memory_format=torch.contiguous_format)
        return tensor.contiguous().view(self.groups, self.outputs // self.groups, -1)

    def matrices(self, parts: int) -> Tensor:
        """[groups, outputs, taps * parts * channels]."""
        weight = self.weight.permute(0, 2, 3, 1)
        return self.operand(weight if parts == 1 else weight.unsqueeze(3).expand(-1, -1, -1, parts, -1))

    def batches(self) -> Iterator[tuple[slice | None, Tensor, Sequence[Tile]]]:
        """Runs of images, each with its dense [N, H, W, C] map and its tiles. Only a large image has several tiles."""
        images, _, rows, columns = self.offset.shape
        per_position = self.taps * (self.channels + NOTES_PER_SAMPLE * self.offset_groups) + self.outputs
        if self.operand_dtype == torch.float32:  # the blocks of a long product
            per_position += self.weight.numel() // DEPTH
        per_image = max(per_position * rows * columns, self.input.numel() // images)
        if per_image * images <= TILE_VALUES:
            yield None, self.input.permute(0, 2, 3, 1).contiguous(), [None]
            return
        positions = TILE_VALUES // per_position
        across, down = _even_step(columns, positions), _even_step(rows, positions // columns)
        step = _even_step(images, TILE_VALUES // per_image)
        for first in range(0, images, step):
            batch = slice(first, first + step)
            corners = itertools.product(range(0, rows, down), range(0, columns, across))
            tiles = [(batch, slice(None), slice(y, y + down), slice(x, x + across)) for y, x in corners]
            yield batch, self.input[batch].permute(0, 2, 3, 1).contiguous(), tiles

    def visit(self, features: Tensor, tile: Tile) -> _Visit:
        offset, (y, x) = _part(self.offset, tile), (0, 0) if tile is None else (tile[2].start, tile[3].start)
        images, _, rows, columns = offset.shape
        top, left = y * self.stride[0] - self.padding[0], x * self.stride[1] - self.padding[1]
        window = Window(rows, columns, int(self.strict), top, left, *self.kernel_size, *self.stride, *self.dilation)
        sizes = Sizes(images * rows * columns * self.taps, self.group_channels, self.offset_channels, *features.shape)
        blocks = self.settings.deform_conv2d_samples, self.settings.deform_conv2d_channels
        arguments = features, Maps(offset, *offset.stride()), _maps(self.mask, tile), window, sizes, *blocks
        return _Visit(list_grid(self.offset_groups, sizes.samples, blocks[0]), sizes, arguments)

    def patches(self, visit: _Visit) -> tuple[Tensor, Tensor | None]:
        """[groups, positions, taps * parts * channels], and the number that they have been divided by, if any."""
        depth = self.taps * self.parts * self.group_channels
        patches = self.input.new_empty(self.groups, visit.sizes.samples // self.taps, depth, dtype=self.operand_dtype)
        may_overflow = self.mask is not None and self.operand_dtype == torch.float16
        headroom = patches.new_ones(1, dtype=torch.float32) if may_overflow else None
        for again in range(1 + may_overflow):
            deform_patches_kernel.launch(visit.grid, patches, headroom, again, *visit.arguments)
        return patches, headroom

    def propagate(
        self, patch_grad: Tensor, visit: _Visit,
        offset_grad: Maps | None, mask_grad: Maps | None, map_grad: Tensor | None, add: bool,
    ) -> None:  # fmt: skip
        """Writes a tile's gradients. To `map_grad` it may `add` instead."""
        sizes, keys, factors = visit.sizes, None, None
        if map_grad is not None:
            samples = self.offset_groups * sizes.samples
            squares = self.offset_groups * sizes.images * (sizes.height + 1) * (sizes.width + 1)
            keys = patch_grad.new_empty(samples, dtype=torch.int32 if squares < 2**30 else torch.int64)
            factors = patch_grad.new_empty(samples, 4)
        deform_slope_kernel.launch(visit.grid, patch_grad, offset_grad, mask_grad, keys, factors, *visit.arguments)
        if map_grad is not None and keys is not None and factors is not None:
            gather_map_gradient(map_grad, patch_grad, keys, factors, sizes, add)


def _part(tensor: Tensor, index: Tile | slice) -> Tensor:
    """Indexing takes microseconds, and most calls are one tile."""
    return tensor if index is None else tensor[index]


def _maps(tensor: Tensor | None, tile: Tile) -> Maps | None:
    if tensor is None:
        return None
    part = _part(tensor, tile)
    return Maps(part, *part.stride())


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
    for _, features, tiles in convolution.batches():
        for tile in tiles:
            patches, headroom = convolution.patches(convolution.visit(features, tile))
            if tile is None and bias is None and out.shape[0] == 1 and out.dtype == convolution.dtype:
                # The products of one image are its output, which saves a copy.
                multiply(matrices, patches.mT, out.view(*matrices.shape[:2], -1))
                return out
            products = _restored(multiply(matrices, patches.mT), headroom)
            del patches  # before the next tile's are made
            target = _part(out, tile)
            _, _, rows, columns = shape = target.shape
            products = products.as_strided(shape, (rows * columns, products.shape[2], columns, 1))
            if bias is None:
                target.copy_(products)
            else:
                torch.add(products, bias.view(-1, 1, 1), out=target)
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
        dtype = compute_dtype(grad, bias_grad)
        gradients = *gradients[:3], grad.sum((0, 2, 3), dtype=dtype).to(bias_grad.dtype), mask_grad
    if not (grad.numel() and weight.numel()):
        for gradient in (input_grad, offset_grad, weight_grad, mask_grad):
            gradient.zero_()
        return gradients

    convolution = _Convolution(input, offset, weight, bias, mask, stride, padding, dilation, strict)
    matrices = convolution.matrices(1) if wants_input or wants_offset or wants_mask else None
    matrix_grad = None
    for batch, features, tiles in convolution.batches():
        map_grad = _part(input_grad, batch) if input_grad.numel() else None
        # Several tiles add up their shares, which must not be rounded in between.
        sums = None if map_grad is None or len(tiles) == 1 else torch.zeros_like(map_grad, dtype=convolution.dtype)
        for tile in tiles:
            upstream, visit = convolution.operand(_part(grad, tile).transpose(0, 1)), convolution.visit(features, tile)
            if wants_weight:
                patches, headroom = convolution.patches(visit)
                products = _restored(multiply(upstream, patches), headroom)
                del patches  # before the next buffer of its size is made
                matrix_grad = products if matrix_grad is None else matrix_grad.add_(products)
            if matrices is not None:
                by_offset = _maps(offset_grad if wants_offset else None, tile)
                by_mask = _maps(mask_grad if wants_mask else None, tile)
                by_map, add = (map_grad, False) if sums is None else (sums, True)
                convolution.propagate(multiply(upstream.mT, matrices), visit, by_offset, by_mask, by_map, add)
        if map_grad is not None and sums is not None:
            map_grad.copy_(sums)
    if matrix_grad is not None:
        if convolution.parts > 1:
            matrix_grad = matrix_grad.view(-1, convolution.parts, convolution.group_channels).sum(1)
        weight_grad.copy_(matrix_grad.view(convolution.outputs, *convolution.kernel_size, -1).permute(0, 3, 1, 2))
    return gradients


strict_deform_conv2d = partial(deform_conv2d, strict=True)
strict_deform_conv2d_backward = partial(deform_conv2d_backward, strict=True)
