"""R3Det's feature refinement. The public function is in `tritonops.compat.mmcv`."""

from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.wrapper import operator


@operator("deformable.feature_align")
def rotated_feature_align(features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    return features.new_empty(features.shape)


@operator("deformable.feature_align")
def rotated_feature_align_backward(
    grad: Tensor, boxes: Tensor, channels_last: bool, scale: float, points: int
) -> Tensor:
    return empty_features(grad, grad.shape, channels_last)


def _save_boxes(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = is_channels_last(inputs[0]), *inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (rotated_feature_align_backward(grad, ctx.saved_tensors[0], *ctx.options),)


rotated_feature_align.register_autograd(_differentiate, _save_boxes)
