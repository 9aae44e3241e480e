"""Deformable convolution, versions 1 and 2."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tritonops._core.checks import check_tensor, checked_int
from tritonops._core.dtypes import FLOATS
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator
from tritonops.kernels.deformable.outputs import (
    DeformConvGradients,
    empty_deform_conv_gradients,
    empty_deform_conv_output,
    group_count,
)
from tritonops.ops import _onnx
from tritonops.ops._gradients import differentiate_wanted
from tritonops.ops._rois import check_features

MAX_SIDE = 2**30 - 1  # a position plus a clamped offset then fits in 32 bits

Pair = int | Sequence[int]
Convolution = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Sequence[int], Sequence[int], Sequence[int]]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are each moved by an offset.

    Each tap is read bilinearly, and scaled by a mask if there is one.

    The map is zero beyond its edges. An offset that isn't finite gives NaN at its output position.

    `groups` and `offset_groups` follow from the shapes. Each must divide `C`, and neither need divide the other. The
    padded height and width, the stride and the dilation must be below 2**30.

    Args:
        input: [N, C, H, W]. The tensors may each have any floating-point type and layout.
        offset: [N, offset_groups * kh * kw * 2, out_height, out_width], a (y, x) pair for each tap.
        weight: [out_channels, C // groups, kh, kw].
        bias: [out_channels].
        stride: The step between output positions, as (y, x) or one number for both.
        padding: The zeros on each side of the map, likewise.
        dilation: The step between taps, likewise.
        mask: [N, offset_groups * kh * kw, out_height, out_width].

    Returns:
        [N, out_channels, out_height, out_width], in the type of `input`, and differentiable in all five tensors.
    """
    return _deform_conv2d(*checked_convolution(input, offset, weight, bias, mask, stride, padding, dilation))


def checked_convolution(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Pair, padding: Pair, dilation: Pair,
) -> Convolution:  # fmt: skip
    """The operators' arguments."""
    stride, padding = checked_pair("stride", stride, 1), checked_pair("padding", padding, 0)
    dilation = checked_pair("dilation", dilation, 1)
    check_features("input", input)
    images, channels, height, width = input.shape
    kernel_height, kernel_width = _checked_kernel_size(weight, channels)
    rows = output_side(height, kernel_height, stride[0], padding[0], dilation[0])
    columns = output_side(width, kernel_width, stride[1], padding[1], dilation[1])
    check_tensor("offset", offset, images, "2 * offset_groups * kh * kw", rows, columns, dtypes=FLOATS)
    _check_offset_groups(offset.shape[1], kernel_height * kernel_width, channels)
    if mask is not None:
        check_tensor("mask", mask, images, offset.shape[1] // 2, rows, columns, dtypes=FLOATS)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[0], dtypes=FLOATS)
    return input, offset, weight, bias, mask, stride, padding, dilation


class DeformConv2d(nn.Module):
    """`deform_conv2d` with a weight and a bias of its own, named and initialised as in `nn.Conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = checked_int("in_channels", in_channels, 1)
        self.out_channels = checked_int("out_channels", out_channels, 1)
        self.kernel_size = checked_pair("kernel_size", kernel_size, 1)
        self.stride = checked_pair("stride", stride, 1)
        self.padding = checked_pair("padding", padding, 0)
        self.dilation = checked_pair("dilation", dilation, 1)
        self.groups = checked_int("groups", groups, 1)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if channels % groups:
                raise ValueError(f"{name} must be divisible by groups, got {channels} and {groups}")
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Both are uniform within 1 / sqrt(inputs per output)."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            limit = 1 / math.sqrt(self.weight[0].numel())
            nn.init.uniform_(self.bias, -limit, limit)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        defaults = {"padding": (0, 0), "dilation": (1, 1), "groups": 1}
        parts += [f"{name}={getattr(self, name)}" for name, value in defaults.items() if getattr(self, name) != value]
        return ", ".join(parts if self.bias is not None else [*parts, "bias=False"])


def checked_pair(name: str, value: Any, low: int) -> tuple[int, int]:
    y, x = value if type(value) is tuple and len(value) == 2 else (value, value)
    if type(y) is int and type(x) is int and low <= y <= MAX_SIDE and low <= x <= MAX_SIDE:  # the usual, sooner
        return y, x
    several = isinstance(value, list | tuple | range) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    values = value if several else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be an integer or a (y, x) pair, got {len(values)} values")
    y, x = checked_int(name, values[0], low), checked_int(name, values[1], low)
    if y > MAX_SIDE or x > MAX_SIDE:
        raise ValueError(f"{name} must be at most {MAX_SIDE}, got {value}")
    return y, x


def _checked_kernel_size(weight: Any, channels: int) -> tuple[int, int]:
    check_tensor("weight", weight, "out_channels", "C // groups", "kh", "kw", dtypes=FLOATS)
    outputs, group_channels, kernel_height, kernel_width = weight.shape
    if kernel_height == 0 or kernel_width == 0:
        raise ValueError(f"weight must have at least one tap, got shape {list(weight.shape)}")
    groups = group_count(channels, weight)
    if groups == 0 or groups * group_channels != channels:
        raise ValueError(f"weight.shape[1] must split input's {channels} channels into groups, got {group_channels}")
    if outputs % groups != 0:
        raise ValueError(f"weight.shape[0] must be a multiple of the {groups} groups, got {outputs}")
    return kernel_height, kernel_width


def _check_offset_groups(offset_channels: int, taps: int, channels: int) -> None:
    if offset_channels == 0 or offset_channels % (2 * taps) != 0:
        raise ValueError(
            f"offset.shape[1] must be a positive multiple of 2 * kh * kw = {2 * taps}, got {offset_channels}"
        )
    groups = offset_channels // (2 * taps)
    if channels % groups != 0:
        raise ValueError(f"offset must have a number of groups that divides input's {channels} channels, got {groups}")


def output_side(side: int, taps: int, stride: int, padding: int, dilation: int, limit: int = MAX_SIDE) -> int:
    padded, span = side + 2 * padding, dilation * (taps - 1) + 1
    if unusual(padded < span, "an input that is smaller than the kernel"):
        raise ValueError(
            f"input with its padding must cover the {span} cells of a kernel at its dilation, got {padded}"
        )
    if unusual(padded > limit, "an input that is too high or wide"):
        raise ValueError(f"input with its padding must be at most {limit} cells high and wide, got {padded}")
    return (padded - span) // stride + 1


@operator("deformable.deform_conv", "B _ _ _, B _ Y X, O _ _ _, O, B _ Y X", onnx=_onnx.deform_conv2d)
def _deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    return empty_deform_conv_output(input, offset, weight)


@operator("deformable.deform_conv", "B O Y X, B _ _ _, B _ Y X, O _ _ _, O, B _ Y X", kind="backward")
def _deform_conv2d_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], wanted: Sequence[bool],
) -> DeformConvGradients:  # fmt: skip
    return empty_deform_conv_gradients((input, offset, weight, bias, mask), wanted)


@operator("deformable.deform_conv", "B _ _ _, B _ Y X, O _ _ _, O, B _ Y X", onnx=_onnx.strict_deform_conv2d)
def strict_deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    """MMCV's rule: a sample that isn't finite, or lies at exactly -1, reads 0 and has no slope."""
    return empty_deform_conv_output(input, offset, weight)


@operator("deformable.deform_conv", "B O Y X, B _ _ _, B _ Y X, O _ _ _, O, B _ Y X", kind="backward")
def strict_deform_conv2d_backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], wanted: Sequence[bool],
) -> DeformConvGradients:  # fmt: skip
    return empty_deform_conv_gradients((input, offset, weight, bias, mask), wanted)


differentiate_wanted(_deform_conv2d, _deform_conv2d_backward, range(5))
differentiate_wanted(strict_deform_conv2d, strict_deform_conv2d_backward, range(5))
