"""The shapes, types and layouts of results, where a declaration and its launcher both need them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritonops._core.sizes import unusual

AttentionGradients = tuple[Tensor, Tensor, Tensor]
DeformConvGradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def is_channels_last(features: Tensor) -> bool:
    """Whether neighbouring channels lie closer in memory than neighbouring columns, as they do in slices too."""
    _, channel_stride, _, x_stride = features.stride()
    return channel_stride < x_stride and features.shape[1] > 1


def empty_features(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """An uninitialised [N, C, H, W] map with the type and device of `like`, to hold a gradient."""
    if channels_last:
        return torch.empty(*shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)
    return like.new_empty(*shape)


def empty_roi_pool_outputs(input: Tensor, boxes: Tensor, bins_y: int, bins_x: int) -> tuple[Tensor, Tensor]:
    """The maxima, and the cell `y * W + x` of each as [K, bins_y, bins_x, C], with -1 where there is none."""
    count, (_, channels, height, width) = boxes.shape[0], input.shape
    # With room for tiles that overhang the map.
    index = torch.int64 if unusual(height * width >= 2**30, "a map of 2**30 cells") else torch.int32
    maxima = input.new_empty(count, channels, bins_y, bins_x)
    return maxima, input.new_empty(count, bins_y, bins_x, channels, dtype=index)


def empty_roi_align_max_outputs(input: Tensor, rois: Tensor, bins_y: int, bins_x: int) -> tuple[Tensor, Tensor]:
    """The maxima, and as [K, bins_y, bins_x, C] the place of each among its bin's samples on the map, or -1."""
    count, (_, channels, height, width) = rois.shape[0], input.shape
    many = unusual((2 * height + 64) * (2 * width + 64) >= 2**31, "a map of 2**29 cells")
    maxima = input.new_empty(count, channels, bins_y, bins_x)
    return maxima, input.new_empty(count, bins_y, bins_x, channels, dtype=torch.int64 if many else torch.int32)


def empty_attention_output(value: Tensor, weights: Tensor) -> Tensor:
    images, _, heads, channels = value.shape
    return value.new_empty(images, weights.shape[1], heads * channels)


def empty_gradient(tensor: Tensor, wanted: bool) -> Tensor:
    """An operator can't return `None`, so an unwanted gradient has no elements."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format) if wanted else tensor.new_empty(0)


def empty_map_gradient(features: Tensor, wanted: bool) -> Tensor:
    """Likewise, in the layout of `features`."""
    return empty_features(features, features.shape, is_channels_last(features)) if wanted else features.new_empty(0)


def group_count(channels: int, weight: Tensor) -> int:
    return channels // weight.shape[1] if weight.shape[1] != 0 else 1


def empty_deform_conv_output(input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:])


def empty_deform_conv_gradients(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> DeformConvGradients:
    """For input, offset, weight, bias and mask. An operator can't return `None`, so unwanted ones have no elements."""
    input = tensors[0]
    assert input is not None
    first = empty_map_gradient(input, wanted[0])
    offset, weight, bias, mask = (
        tensor.new_empty(tensor.shape) if tensor is not None and needed else input.new_empty(0)
        for tensor, needed in zip(tensors[1:], wanted[1:], strict=True)
    )
    return first, offset, weight, bias, mask
