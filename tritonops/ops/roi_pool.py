"""RoI max pooling, as in Fast R-CNN."""

from collections.abc import Sequence

from torch import Tensor, fx, nn

from tritonops._core.outputs import empty_features
from tritonops._core.wrapper import operator
from tritonops.kernels.roi.outputs import empty_roi_pool_outputs
from tritonops.ops import _onnx
from tritonops.ops._gradients import differentiate_maxima
from tritonops.ops._rois import (
    check_pooled_features,
    checked_output_size,
    checked_rois,
    checked_scale,
)

fx.wrap("roi_pool")  # a traced module records the call, since its checks need real tensors


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """The maximum of each bin of each RoI. The RoI's corners are rounded to whole cells.

    A bin without cells gives 0. Of equal maxima the first in reading order gets the gradient, and NaN never wins.

    Args:
        input: [N, C, H, W], in any floating-point type and layout.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or one [L, 4] tensor per image. A RoI with a negative index
            gives zeros; one with an index past the batch or a non-finite corner gives NaN.
        output_size: The number of bins, as (height, width) or one number for both.
        spatial_scale: The factor from the boxes' coordinates to the map's.

    Returns:
        [K, C, height, width], in the type of `input`, and differentiable in it.
    """
    check_pooled_features("input", input)
    rois, (rows, columns) = checked_rois("boxes", boxes, input.shape[0]), checked_output_size(output_size)
    return _roi_pool(input, rois, rows, columns, checked_scale("spatial_scale", spatial_scale))[0]


class RoIPool(nn.Module):
    """`roi_pool` as a module."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


@operator("roi.roi_pool", "_ _ _ _, _ 5", kind="roi", onnx=_onnx.roi_pool)
def _roi_pool(input: Tensor, boxes: Tensor, bins_y: int, bins_x: int, scale: float) -> tuple[Tensor, Tensor]:
    return empty_roi_pool_outputs(input, boxes, bins_y, bins_x)


@operator("roi.roi_pool", "K C Y X, K 5, K Y X C", kind="backward")
def _roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int], channels_last: bool, scale: float
) -> Tensor:
    return empty_features(grad, shape, channels_last)


@operator("roi.roi_pool", "_ _ _ _, _ 5", kind="roi")
def unrounded_roi_pool(input: Tensor, boxes: Tensor, bins_y: int, bins_x: int, scale: float) -> tuple[Tensor, Tensor]:
    """MMCV's bins: a RoI ends one pixel past its second corner, and isn't rounded before it is divided."""
    return empty_roi_pool_outputs(input, boxes, bins_y, bins_x)


@operator("roi.roi_pool", "K C Y X, K 5, K Y X C", kind="backward")
def unrounded_roi_pool_backward(
    grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int], channels_last: bool, scale: float
) -> Tensor:
    return empty_features(grad, shape, channels_last)


differentiate_maxima(_roi_pool, _roi_pool_backward)
differentiate_maxima(unrounded_roi_pool, unrounded_roi_pool_backward)
