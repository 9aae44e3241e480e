"""RoIAlign that takes the largest of a bin's samples. The public function is `tritonops.compat.mmcv.roi_align`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_features, empty_roi_align_max_outputs, is_channels_last
from tritonops._core.wrapper import operator


@operator("roi.roi_align_max")
def roi_align_max(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    return empty_roi_align_max_outputs(input, rois, bins_y, bins_x)


@operator("roi.roi_align_max")
def roi_align_max_backward(
    grad: Tensor, rois: Tensor, winners: Tensor, shape: Sequence[int], channels_last: bool, scale: float,
    sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    return empty_features(grad, shape, channels_last)


def _save_winners(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, rois = inputs[:2]
    ctx.save_for_backward(rois, output[1])
    ctx.options = input.shape, is_channels_last(input), *inputs[4:]
    ctx.set_materialize_grads(False)  # or autograd fills a gradient for the winners with zeros


def _differentiate(ctx: Any, grad: Tensor | None, _winners_grad: None) -> tuple[Tensor | None]:
    rois, winners = ctx.saved_tensors
    return (None if grad is None else roi_align_max_backward(grad, rois, winners, *ctx.options),)


roi_align_max.register_autograd(_differentiate, _save_winners)
