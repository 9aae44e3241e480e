"""Deformable RoI pooling."""

import sys
from collections.abc import Sequence

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float
from tritonops._core.dtypes import FLOATS
from tritonops._core.outputs import empty_gradient, empty_map_gradient
from tritonops._core.wrapper import operator
from tritonops.ops._gradients import differentiate_wanted
from tritonops.ops._rois import checked_bins, checked_map_and_rois, checked_sampling_ratio, checked_scale
from tritonops.ops.roi_align_max import roi_align


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """`mmcv.ops.deform_roi_pool`: aligned `roi_align` with an offset for each bin.

    A RoI may have up to 2**26 bins.

    Args:
        input: `[N, C, H, W]`, of any floating-point type and layout.
        rois: `[K, 5]` as `(image index, x1, y1, x2, y2)`. Padding and faulty ones are treated as in `roi_align`.
        offset: `[K, 2, height, width]`, x first. `None`, or a tensor `[0]`, moves nothing. A bin whose offset isn't
            finite gives NaN and no gradient.
        output_size: the number of bins, as `(height, width)` or one number for both.
        spatial_scale: the factor from the RoIs' coordinates to those of `input`.
        sampling_ratio: samples per bin along each side, up to 64. If not positive, the bin's length, rounded up.
        gamma: a bin moves by its offset times this, times the RoI's width or height.

    Returns:
        `[K, C, height, width]` with the type of `input`. Differentiable in `input` and `offset`.
    """
    if offset is None or moves_nothing(offset):
        _checked_gamma(gamma)
        return roi_align(input, rois, output_size, spatial_scale, sampling_ratio)
    options = output_size, spatial_scale, sampling_ratio, gamma
    return _deform_roi_pool(*checked_deformation(input, rois, offset, *options))


def moves_nothing(offset: Tensor) -> bool:
    return isinstance(offset, Tensor) and offset.dim() == 1 and not len(offset)


def checked_deformation(
    input: Tensor, rois: Tensor, offset: Tensor,
    output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, gamma: float,
) -> tuple[Tensor, Tensor, Tensor, float, int, float]:  # fmt: skip
    rois = checked_map_and_rois(input, rois, 5)
    check_tensor("offset", offset, rois.shape[0], 2, *checked_bins(output_size), dtypes=FLOATS)
    scale = checked_scale("spatial_scale", spatial_scale)
    return input, rois, offset, scale, checked_sampling_ratio(sampling_ratio), _checked_gamma(gamma)


def _checked_gamma(gamma: float) -> float:
    return checked_float("gamma", gamma, -sys.float_info.max, sys.float_info.max)


@operator("roi.deform_roi_pool", "_ _ _ _, K 5, K 2 _ _", kind="roi")
def _deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float
) -> Tensor:
    """`offset` is [K, 2, bins_y, bins_x], with x first."""
    return input.new_empty(rois.shape[0], input.shape[1], *offset.shape[2:])


@operator("roi.deform_roi_pool", "K C Y X, _ C _ _, K 5, K 2 Y X", kind="backward")
def deform_roi_pool_backward(
    grad: Tensor, input: Tensor, rois: Tensor, offset: Tensor, scale: float, sampling_ratio: int, gamma: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return empty_map_gradient(input, wanted[0]), empty_gradient(offset, wanted[1])


differentiate_wanted(_deform_roi_pool, deform_roi_pool_backward, (0, 2))
