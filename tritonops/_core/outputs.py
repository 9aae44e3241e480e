"""The layouts of feature maps and gradients, which declarations and launchers share."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(features: Tensor) -> bool:
    """Whether neighbouring channels lie closer in memory than neighbouring columns, as they do in slices too."""
    _, channel_stride, _, x_stride = features.stride()
    return channel_stride < x_stride and features.shape[1] > 1


def empty_features(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """An uninitialised [N, C, H, W] map with the type and device of `like`, to hold a gradient."""
    if channels_last:
        return torch.empty(*shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)
    return like.new_empty(*shape)


def empty_gradient(tensor: Tensor, wanted: bool) -> Tensor:
    """An operator can't return `None`, so an unwanted gradient has no elements."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format) if wanted else tensor.new_empty(0)


def empty_map_gradient(features: Tensor, wanted: bool) -> Tensor:
    """Likewise, in the layout of `features`."""
    return empty_features(features, features.shape, is_channels_last(features)) if wanted else features.new_empty(0)
