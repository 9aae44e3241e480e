"""RoIAlign of rotated boxes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops._core.checks import checked_flag
from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.wrapper import operator
from tritonops.ops._rois import checked_map_and_rois, checked_output_size, checked_scale
from tritonops.ops.roi_align import checked_sampling


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """`mmcv.ops.roi_align_rotated`: RoIAlign whose bins turn with the box.

    A RoI with a negative image index is padding and gives zeros. One with an index past the batch or a non-finite
    number gives NaN. Neither adds to the gradient, which repeats bit for bit.

    Args:
        input: `[N, C, H, W]`, of any floating-point type and layout.
        rois: `[K, 6]` as `(image index, cx, cy, w, h, angle)`, in radians.
        output_size: the number of bins, as `(height, width)` or one number for both.
        spatial_scale: the factor from the RoIs' coordinates to those of `input`.
        sampling_ratio: samples per bin along each side, up to 64. If not positive, the bin's length, rounded up.
        aligned: if true, a cell's centre lies half a cell past its index. If false it lies at its index, and RoIs are
            enlarged to at least one cell.
        clockwise: whether a positive angle turns clockwise in the image. The default is not `box_iou_rotated`'s.

    Returns:
        `[K, C, height, width]` with the type of `input`. Differentiable in `input`.
    """
    return _roi_align_rotated(
        input,
        checked_map_and_rois(input, rois, 6),
        checked_output_size(output_size),
        checked_scale("spatial_scale", spatial_scale),
        *checked_sampling(sampling_ratio, aligned),
        checked_flag("clockwise", clockwise),
    )


@operator("roi.roi_align_rotated", "_ _ _ _, _ 6", kind="roi")
def _roi_align_rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Tensor:
    """`rois` are [K, 6] as (image index, cx, cy, w, h, radians)."""
    return input.new_empty(rois.shape[0], input.shape[1], *bins)


@operator("roi.roi_align_rotated", "K _ _ _, K 6", kind="backward")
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


_roi_align_rotated.register_autograd(_differentiate, _save_rois)
