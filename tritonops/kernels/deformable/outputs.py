"""Empty results, which a declaration and its launcher both make. It doesn't import Triton."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_gradient, empty_map_gradient

DeformConvGradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def empty_attention_output(value: Tensor, weights: Tensor) -> Tensor:
    images, _, heads, channels = value.shape
    return value.new_empty(images, weights.shape[1], heads * channels)


def empty_deform_sample_output(input: Tensor, weight: Tensor) -> Tensor:
    return input.new_empty(*weight.shape[:3], input.shape[3])


def empty_gradients(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
    return tuple(map(empty_gradient, tensors, wanted))


def zero_gradients(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    return tuple(gradient.zero_() for gradient in empty_gradients(tensors, wanted))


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
