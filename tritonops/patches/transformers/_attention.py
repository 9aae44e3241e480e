"""The three forms that Transformers gives the core of deformable attention. The parameters keep its names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core import routing
from tritonops.ops.attention import ms_deform_attn
from tritonops.patches._upload import may_upload

Shapes = Tensor | Sequence[Sequence[int]]


def of_module(
    self: Any, value: Tensor, value_spatial_shapes: Tensor | None, value_spatial_shapes_list: Shapes,
    level_start_index: Tensor | None, sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    # The shapes come twice. A kernel takes those on the device, which saves an upload; the reference those on the host.
    on_device = torch.compiler.is_compiling() or routing.uses_kernel(routing.choice.name, value.device)
    if on_device and value_spatial_shapes is not None:
        return ms_deform_attn(value, value_spatial_shapes, level_start_index, sampling_locations, attention_weights)
    return with_equal_points(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def with_equal_points(
    value: Tensor, value_spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ms_deform_attn(value, torch.as_tensor(value_spatial_shapes), None, sampling_locations, attention_weights)


def with_points_per_level(
    value: Tensor, value_spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor,
    num_points_list: Sequence[int], method: str = "default",
) -> Tensor:  # fmt: skip
    shapes = torch.as_tensor(value_spatial_shapes)
    return ms_deform_attn(value, shapes, None, sampling_locations, attention_weights, points_per_level=num_points_list)


def is_bilinear(
    value: Tensor, value_spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor,
    num_points_list: Sequence[int], method: str = "default",
) -> bool:  # fmt: skip
    return method == "default" and may_upload(value)
