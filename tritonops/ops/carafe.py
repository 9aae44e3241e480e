"""Content-aware upsampling. The public functions are in `tritonops.compat.mmcv`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_gradient, empty_map_gradient
from tritonops._core.wrapper import operator


@operator("deformable.carafe")
def carafe(features: Tensor, masks: Tensor, side: int, groups: int, scale: int) -> Tensor:
    return features.new_empty(*features.shape[:2], *masks.shape[2:])


@operator("deformable.carafe")
def carafe_backward(
    grad: Tensor, features: Tensor, masks: Tensor, side: int, groups: int, scale: int, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    return empty_map_gradient(features, wanted[0]), empty_gradient(masks, wanted[1])


def _save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (features, masks), (side, groups, scale), wanted = ctx.saved_tensors, ctx.options, list(ctx.needs_input_grad[:2])
    gradients = carafe_backward(grad, features, masks, side, groups, scale, wanted)
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True))


carafe.register_autograd(_differentiate, _save)
