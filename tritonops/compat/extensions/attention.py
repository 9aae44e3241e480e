"""Deformable DETR's `MultiScaleDeformableAttention`, which Grounding DINO builds as `groundingdino._C`."""

from torch import Tensor

from tritonops.compat.mmcv._entries.deformable import attention_gradients, ms_deform_attn_forward

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_backward(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc: Tensor, attn_weight: Tensor,
    grad_output: Tensor, im2col_step: int,
) -> list[Tensor]:  # fmt: skip
    return [*attention_gradients(value, spatial_shapes, level_start_index, sampling_loc, attn_weight, grad_output)]
