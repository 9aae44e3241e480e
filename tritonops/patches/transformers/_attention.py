"""Transformers' deformable attention: two modules, and three forms of the core. The parameters keep its names."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.torch_private import has_hooks
from tritonops.ops.attention import ms_deform_attn
from tritonops.patches._attention import Shapes, attend, nearest_shapes, softmax_over_samples
from tritonops.patches._engine import is_stock
from tritonops.patches._engine.parts import Function
from tritonops.patches._upload import may_upload

DEFORMABLE_DETR = "transformers.models.deformable_detr.modeling_deformable_detr"
MASK2FORMER = "transformers.models.mask2former.modeling_mask2former"


def of_deformable_detr(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None, position_embeddings: Tensor | None = None, reference_points: Any = None,
    spatial_shapes: Any = None, spatial_shapes_list: Any = None, level_start_index: Any = None, **_kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def core(value: Tensor, *samples: Tensor) -> Tensor:
        return self.attn(value, spatial_shapes, spatial_shapes_list, level_start_index, *samples, self.im2col_step)

    shapes = nearest_shapes(hidden_states, spatial_shapes, spatial_shapes_list)
    return _attended(
        self, core, hidden_states, position_embeddings, encoder_hidden_states,
        None if attention_mask is None else ~attention_mask, reference_points, spatial_shapes_list, shapes,
    )  # fmt: skip


def has_stock_core(self: Any, *_args: Any, **_kwargs: Any) -> bool:
    """We don't call it, so its hooks wouldn't run."""
    kind = sys.modules[DEFORMABLE_DETR].MultiScaleDeformableAttention
    return is_stock(self.attn, kind, "forward") and not has_hooks(self.attn)


def of_mask2former(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None, position_embeddings: Tensor | None = None, reference_points: Any = None,
    spatial_shapes_list: Any = None, level_start_index: Any = None, output_attentions: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def core(value: Tensor, *samples: Tensor) -> Tensor:
        return sys.modules[MASK2FORMER].multi_scale_deformable_attention(value, spatial_shapes_list, *samples)

    return _attended(
        self, core, hidden_states, position_embeddings, encoder_hidden_states, attention_mask, reference_points,
        spatial_shapes_list, torch.as_tensor(spatial_shapes_list),
    )  # fmt: skip


def may_upload_shapes(self: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> bool:
    return may_upload(hidden_states)


def _attended(
    self: Any, core: Function, states: Tensor, positions: Tensor | None, cells: Tensor, padding: Tensor | None,
    references: Tensor, listed: Shapes, shapes: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The weights are only for a caller that wants to see them."""
    if sum(height * width for height, width in listed) != cells.shape[1]:
        raise ValueError("spatial_shapes_list must have as many cells as encoder_hidden_states")
    query, sizes = states if positions is None else states + positions, (self.n_heads, self.n_levels, self.n_points)
    output, logits = attend(self, core, sizes, query, cells, padding, references, shapes, None)
    return output, softmax_over_samples(logits)


def of_module(
    self: Any, value: Tensor, value_spatial_shapes: Tensor | None, value_spatial_shapes_list: Shapes,
    level_start_index: Tensor | None, sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    shapes = nearest_shapes(value, value_spatial_shapes, value_spatial_shapes_list)
    # Transformers never reads `level_start_index`, so it may hold anything.
    return ms_deform_attn(value, shapes, None, sampling_locations, attention_weights)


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
