"""What is replaced in rfdetr: the core of its attention. The parameters keep its names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_values
from tritonops.ops.attention import ms_deform_attn
from tritonops.patches import _probes
from tritonops.patches._attention import Shapes, by_level, nearest_shapes
from tritonops.patches._engine import Part, Seam, twice_differentiable
from tritonops.patches._engine.parts import Arguments, always
from tritonops.patches._upload import may_upload

_MODULE = "models.ops.functions.ms_deform_attn_func"
_SAMPLER = "_bilinear_grid_sample"


def attention(
    value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor,
    value_spatial_shapes_hw: Shapes | None = None, grid_sample: Any = None,
) -> Tensor:  # fmt: skip
    shapes = nearest_shapes(value, value_spatial_shapes, value_spatial_shapes_hw)
    listed = value_spatial_shapes if value_spatial_shapes_hw is None else torch.as_tensor(value_spatial_shapes_hw)
    check_values(listed.prod(1).sum() == value.shape[3], RuntimeError, "value must have as many cells as its levels")
    rows = value.permute(0, 3, 1, 2).contiguous()  # it has cells last, and a kernel reads a cell's channels at once
    return ms_deform_attn(rows, shapes, None, *by_level(len(shapes), sampling_locations, attention_weights))


def applies(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor,
    value_spatial_shapes_hw: Any = None, grid_sample: Any = None,
) -> bool:  # fmt: skip
    """Its exporters bring samplers of their own."""
    is_usual = grid_sample is None or (
        getattr(grid_sample, "__name__", "") == _SAMPLER and grid_sample.__module__.startswith("rfdetr.")
    )
    return is_usual and may_upload(value)


def probes(module: Any) -> Iterator[Arguments]:
    for case in _probes.attention():
        yield case | {
            "value": case["value"].detach().permute(0, 2, 3, 1).contiguous().requires_grad_(),
            "attention_weights": _probes.with_levels_joined(case)["attention_weights"],
            "value_spatial_shapes_hw": case["value_spatial_shapes"].tolist(),
            "grid_sample": getattr(module, _SAMPLER, None),
        }


PARTS = (
    Part(
        "attention",
        f"{_MODULE}.ms_deform_attn_core_pytorch",
        twice_differentiable(attention),
        covers=(f"{_MODULE}.{_SAMPLER}",),
        seam=Seam(probes),
        applies=applies,
        slower_on_cpu=always,  # its heads have too few channels to repay the reference's indices
        takes_original=True,
    ),
)
