"""DCNv2's `_ext`, which CenterNet and its descendants build."""

from typing import Any

import torch
from torch import Tensor

from tritonops.compat.mmcv._deform_conv import checked_arguments, modulated_deform_conv2d
from tritonops.compat.mmcv._entries.common import check_upstream
from tritonops.compat.mmcv._entries.deformable import convolution_gradients
from tritonops.ops import ps_roi

__all__ = ["dcn_v2_backward", "dcn_v2_forward", "dcn_v2_psroi_pooling_backward", "dcn_v2_psroi_pooling_forward"]


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int,
    stride_h: int, stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, deformable_group: int,
) -> Tensor:  # fmt: skip
    steps = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return modulated_deform_conv2d(input, offset, mask, weight, bias, *steps, 1, deformable_group)


def dcn_v2_backward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, grad_output: Tensor, kernel_h: int,
    kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int,
    deformable_group: int,
) -> list[Tensor]:  # fmt: skip
    steps = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    arguments = checked_arguments(input, offset, weight, bias, mask, steps, 1, deformable_group)
    of_input, of_offset, of_weight, of_bias, of_mask = convolution_gradients(
        "grad_output", grad_output, arguments, [True] * 5
    )
    return [of_input, of_offset, of_mask, of_weight, of_bias]


def dcn_v2_psroi_pooling_forward(input: Tensor, bbox: Tensor, trans: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The second result counts each bin's samples for the backward call. Ours needs no count, so it is empty."""
    return ps_roi.ps_roi(*_checked_pooling(input, bbox, trans, *options)), input.new_empty(0)


def dcn_v2_psroi_pooling_backward(
    out_grad: Tensor, input: Tensor, bbox: Tensor, trans: Tensor, top_count: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    data, rois, shifts, *rest = _checked_pooling(input, bbox, trans, *options)
    check_upstream("out_grad", out_grad, input, len(rois), options[2], options[4], options[4])
    of_input = ps_roi.ps_roi_backward(out_grad, rois, shifts, data.shape, False, *rest)
    if shifts is None:
        return of_input, torch.zeros_like(trans)
    return of_input, ps_roi.ps_roi_trans_backward(out_grad, data, rois, shifts, *rest)


def _checked_pooling(
    input: Tensor, bbox: Tensor, trans: Tensor, no_trans: int, spatial_scale: float, output_dim: int, group_size: int,
    pooled_size: int, part_size: int, sample_per_part: int, trans_std: float,
) -> tuple[Any, ...]:  # fmt: skip
    sizes = output_dim, group_size, pooled_size, part_size, sample_per_part
    return ps_roi.checked_deformable(input, bbox, trans, spatial_scale, *sizes, trans_std, bool(no_trans))
