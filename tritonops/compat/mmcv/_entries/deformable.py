"""Entry points for deformable convolution and attention."""

from collections.abc import Sequence

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_flag, checked_float
from tritonops.compat.mmcv._attention import MultiScaleDeformableAttnFunction
from tritonops.compat.mmcv._deform_conv import checked_arguments
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, entry, fill
from tritonops.ops.attention import checked_attention, strict_ms_deform_attn_backward
from tritonops.ops.deform_conv import Convolution, strict_deform_conv2d, strict_deform_conv2d_backward


@entry
def ms_deform_attn_forward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    levels = value_spatial_shapes, value_level_start_index
    return MultiScaleDeformableAttnFunction.apply(value, *levels, sampling_locations, attention_weights, im2col_step)


@entry
def ms_deform_attn_backward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, grad_output: Tensor,
    grad_value: Tensor, grad_sampling_loc: Tensor, grad_attn_weight: Tensor, im2col_step: int,
) -> None:  # fmt: skip
    inputs = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    of_value, of_locations, of_weights = attention_gradients(*inputs, grad_output)
    add_to("grad_value", grad_value, of_value)
    fill("grad_sampling_loc", grad_sampling_loc, of_locations)
    fill("grad_attn_weight", grad_attn_weight, of_weights)


def attention_gradients(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = checked_attention(value, shapes, starts, locations, weights)
    check_upstream("grad_output", grad_output, value, *weights.shape[:2], value.shape[2] * value.shape[3])
    return strict_ms_deform_attn_backward(grad_output, *arguments, [True] * 3)


@entry
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    steps = (dH, dW), (padH, padW), (dilationH, dilationW)
    arguments = checked_arguments(input, offset, weight, None, None, steps, group, deformable_group)
    fill("output", output, strict_deform_conv2d(*arguments))


@entry
def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor, weight: Tensor,
    columns: Tensor, kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    steps = (dH, dW), (padH, padW), (dilationH, dilationW)
    arguments = checked_arguments(input, offset, weight, None, None, steps, group, deformable_group)
    gradients = convolution_gradients("gradOutput", gradOutput, arguments, [True, True, False, False, False])
    add_to("gradInput", gradInput, gradients[0])
    fill("gradOffset", gradOffset, gradients[1])


@entry
def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:  # fmt: skip
    steps = (dH, dW), (padH, padW), (dilationH, dilationW)
    # The weight's gradient depends only on its shape.
    arguments = checked_arguments(input, offset, gradWeight, None, None, steps, group, deformable_group)
    gradient = convolution_gradients("gradOutput", gradOutput, arguments, [False, False, True, False, False])[2]
    gradWeight.add_(gradient, alpha=checked_float("scale", scale))


@entry
def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    steps, extras = ((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)), _extras(bias, with_bias, mask)
    arguments = checked_arguments(input, offset, weight, *extras, steps, group, deformable_group)
    fill("output", output, strict_deform_conv2d(*arguments))


@entry
def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    steps, extras = ((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)), _extras(bias, with_bias, mask)
    arguments = checked_arguments(input, offset, weight, *extras, steps, group, deformable_group)
    gradients = convolution_gradients("grad_output", grad_output, arguments, [True, True, True, bool(with_bias), True])
    add_to("grad_input", grad_input, gradients[0])
    fill("grad_offset", grad_offset, gradients[1])
    add_to("grad_weight", grad_weight, gradients[2])
    fill("grad_mask", grad_mask, gradients[4])
    if with_bias:
        add_to("grad_bias", grad_bias, gradients[3])


def _extras(bias: Tensor, with_bias: bool, mask: Tensor) -> tuple[Tensor | None, Tensor]:
    check_tensor("mask", mask, ...)
    return bias if checked_flag("with_bias", with_bias) else None, mask


def convolution_gradients(
    name: str, grad: Tensor, arguments: Convolution, wanted: Sequence[bool]
) -> tuple[Tensor, ...]:
    input, offset, weight = arguments[:3]
    check_upstream(name, grad, input, input.shape[0], weight.shape[0], *offset.shape[2:])
    return strict_deform_conv2d_backward(grad, *arguments, wanted)
