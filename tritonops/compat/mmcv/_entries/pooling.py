"""Entry points for the RoI operators."""

import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_flag
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv import _roi_pool
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, chosen, entry, fill
from tritonops.ops import deform_roi_pool, roi_align, roi_align_max, roi_align_rotated, roi_pool
from tritonops.ops._rois import (
    check_pooled_features,
    checked_bins,
    checked_map_and_rois,
    checked_output_size,
    checked_rows,
    checked_scale,
)

DIGIT = 256  # a winner's number is kept as two digits, which half types hold exactly


@entry
def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor,
    aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int, pool_mode: int, aligned: bool,
) -> None:  # fmt: skip
    """For the maximum, `argmax_y` and `argmax_x` number each winning sample, where MMCV gives its position."""
    bins = aligned_height, aligned_width
    if chosen("pool_mode", pool_mode, "max", "avg") == "avg":
        fill("output", output, ours.roi_align(input, rois, bins, spatial_scale, sampling_ratio, "avg", aligned))
        return
    rois = checked_map_and_rois(input, rois, 5)
    scale, sampling = checked_scale("spatial_scale", spatial_scale), roi_align.checked_sampling(sampling_ratio, aligned)
    maxima, winners = roi_align_max.roi_align_max(input, rois, *checked_bins(bins), scale, *sampling)
    fill("output", output, maxima)
    fill("argmax_y", argmax_y, winners.permute(0, 3, 1, 2) // DIGIT)
    fill("argmax_x", argmax_x, winners.permute(0, 3, 1, 2) % DIGIT)


@entry
def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor,
    aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int, pool_mode: int, aligned: bool,
) -> None:  # fmt: skip
    rois = _checked_backward(grad_output, rois, 5, grad_input, (aligned_height, aligned_width))
    scale, sampling = checked_scale("spatial_scale", spatial_scale), roi_align.checked_sampling(sampling_ratio, aligned)
    if chosen("pool_mode", pool_mode, "max", "avg") == "avg":
        (gradient,) = roi_align.roi_align_backward(
            grad_output, rois, [grad_input[:, :0]], [False], [scale], 0.0, *sampling
        )
    else:
        check_tensor("argmax_y", argmax_y, *grad_output.shape, dtypes=FLOATS)
        check_tensor("argmax_x", argmax_x, *grad_output.shape, dtypes=FLOATS)
        winners = (argmax_y.int() * DIGIT + argmax_x.int()).permute(0, 2, 3, 1).contiguous()
        gradient = roi_align_max.roi_align_max_backward(
            grad_output, rois, winners, grad_input.shape, False, scale, *sampling
        )
    add_to("grad_input", grad_input, gradient)


@entry
def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, output: Tensor, pooled_height: int, pooled_width: int,
    spatial_scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> None:  # fmt: skip
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned, clockwise
    fill("output", output, ours.roi_align_rotated(input, rois, *options))


@entry
def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, /, pooled_height: int, pooled_width: int,
    spatial_scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> None:  # fmt: skip
    """MMCV's keywords for the three tensors are mixed up, so they go by position."""
    rois = _checked_backward(grad_output, rois, 6, grad_input, (pooled_height, pooled_width))
    gradient = roi_align_rotated.roi_align_rotated_backward(
        grad_output, rois, grad_input.shape, False, checked_scale("spatial_scale", spatial_scale),
        *roi_align.checked_sampling(sampling_ratio, aligned), checked_flag("clockwise", clockwise),
    )  # fmt: skip
    add_to("grad_input", grad_input, gradient)


@entry
def roi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float,
) -> None:  # fmt: skip
    maxima, cells = _roi_pool.maxima_and_cells(input, rois, (pooled_height, pooled_width), spatial_scale)
    fill("output", output, maxima)
    fill("argmax", argmax, cells.permute(0, 3, 1, 2))


@entry
def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float,
) -> None:  # fmt: skip
    rois = _checked_backward(grad_output, rois, 5, grad_input, (pooled_height, pooled_width))
    check_tensor("argmax", argmax, *grad_output.shape, dtypes=(torch.int32,))
    cells, scale = argmax.permute(0, 2, 3, 1), checked_scale("spatial_scale", spatial_scale)
    gradient = roi_pool.unrounded_roi_pool_backward(grad_output, rois, cells, grad_input.shape, False, scale)
    add_to("grad_input", grad_input, gradient)


@entry
def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma
    fill("output", output, ours.deform_roi_pool(input, rois, offset, *options))


@entry
def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, grad_input: Tensor, grad_offset: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    bins = pooled_height, pooled_width
    if deform_roi_pool.moves_nothing(offset):
        roi_align_backward(grad_output, rois, offset, offset, grad_input, *bins, spatial_scale, sampling_ratio, 1, True)
        return
    arguments = deform_roi_pool.checked_deformation(input, rois, offset, bins, spatial_scale, sampling_ratio, gamma)
    check_upstream("grad_output", grad_output, input, len(rois), input.shape[1], *bins)
    gradients = deform_roi_pool.deform_roi_pool_backward(grad_output, *arguments, [True, True])
    add_to("grad_input", grad_input, gradients[0])
    add_to("grad_offset", grad_offset, gradients[1])


def _checked_backward(
    grad_output: Tensor, rois: Tensor, numbers: int, grad_input: Tensor, bins: tuple[int, int]
) -> Tensor:
    check_pooled_features("grad_input", grad_input)
    rois = checked_rows("rois", rois, numbers)
    check_one_device(("grad_input", "rois"), (grad_input, rois))
    check_upstream("grad_output", grad_output, rois, len(rois), grad_input.shape[1], *checked_output_size(bins))
    return rois
