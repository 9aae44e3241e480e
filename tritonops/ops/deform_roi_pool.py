"""Deformable RoI pooling. The public function is in `tritonops.compat.mmcv`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_gradient, empty_map_gradient
from tritonops._core.wrapper import operator


@operator("roi.deform_roi_pool")
def deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float
) -> Tensor:
    """`offset` is [K, 2, bins_y, bins_x], with x first."""
    return input.new_empty(rois.shape[0], input.shape[1], *offset.shape[2:])


@operator("roi.deform_roi_pool")
def deform_roi_pool_backward(
    grad: Tensor, input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return empty_map_gradient(input, wanted[0]), empty_gradient(offset, wanted[1])


def _save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (input, rois, offset), wanted = ctx.saved_tensors, [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
    scale, sampling_ratio, gamma = ctx.options
    input_grad, offset_grad = deform_roi_pool_backward(grad, input, rois, offset, scale, sampling_ratio, gamma, wanted)
    return input_grad if wanted[0] else None, None, offset_grad if wanted[1] else None


deform_roi_pool.register_autograd(_differentiate, _save)
