"""MMCV's module of deformable attention, in one kernel between its linear layers. The parameters keep its names."""

import sys
from typing import Any

from torch import Tensor

from tritonops._core.checks import check_values
from tritonops.patches._attention import attend

MODULE = "mmcv.ops.multi_scale_deform_attn"


def forward(
    self: Any, query: Tensor, key: Any = None, value: Tensor | None = None, identity: Tensor | None = None,
    query_pos: Tensor | None = None, key_padding_mask: Tensor | None = None, reference_points: Any = None,
    spatial_shapes: Any = None, level_start_index: Tensor | None = None, **_kwargs: Any,
) -> Tensor:  # fmt: skip
    def batch_first(tensor: Tensor) -> Tensor:
        return tensor if self.batch_first else tensor.transpose(0, 1)

    def core(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return sys.modules[MODULE].multi_scale_deformable_attn_pytorch(value, spatial_shapes, locations, weights)

    cells = batch_first(query if value is None else value)
    fits = spatial_shapes.prod(1).sum() == cells.shape[1]
    check_values(fits, AssertionError, "spatial_shapes must have as many cells as value")
    # Only on CUDA does MMCV read the starts, and skip the samples that its compiled operator skips.
    attended, _ = attend(
        self, core, (self.num_heads, self.num_levels, self.num_points),
        batch_first(query if query_pos is None else query + query_pos), cells, key_padding_mask, reference_points,
        spatial_shapes, level_start_index if cells.is_cuda else None, strict=cells.is_cuda,
    )  # fmt: skip
    return self.dropout(batch_first(attended)) + (query if identity is None else identity)


def applies(self: Any, *_args: Any, **kwargs: Any) -> bool:
    """`residual` is an old name, which MMCV's decorator handles. Projects also swap its autograd function."""
    return "residual" not in kwargs and sys.modules[MODULE].MultiScaleDeformableAttnFunction.__module__ == MODULE
