"""RoIAlign of rotated boxes. The public function is `tritonops.compat.mmcv.roi_align_rotated`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.wrapper import operator


@operator("roi.roi_align_rotated")
def roi_align_rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Tensor:
    """`rois` are [K, 6] as (image index, cx, cy, w, h, radians)."""
    return input.new_empty(rois.shape[0], input.shape[1], *bins)


@operator("roi.roi_align_rotated")
def roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, shape: Sequence[int], channels_last: bool,
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Tensor:  # fmt: skip
    return empty_features(grad, shape, channels_last)


def _save_rois(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    input, rois, _, *sampling = inputs
    ctx.save_for_backward(rois)
    ctx.options = input.shape, is_channels_last(input), *sampling


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (rois,) = ctx.saved_tensors
    return (roi_align_rotated_backward(grad, rois, *ctx.options),)


roi_align_rotated.register_autograd(_differentiate, _save_rois)
