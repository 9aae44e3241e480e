"""MMCV's RoIAlign, which may take the largest of a bin's samples."""

from collections.abc import Sequence

from torch import Tensor

from tritonops._core.checks import check_choice
from tritonops._core.outputs import empty_features
from tritonops._core.wrapper import operator
from tritonops.kernels.roi.outputs import empty_roi_align_max_outputs
from tritonops.ops._gradients import differentiate_maxima
from tritonops.ops._rois import checked_bins, checked_map_and_rois, checked_scale
from tritonops.ops.roi_align import checked_sampling
from tritonops.ops.roi_align import roi_align as mean_roi_align


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """`mmcv.ops.roi_align`: `tritonops.roi_align`, aligned by default. `rois` are `[K, 5]`.

    With `pool_mode="max"` a bin gives its largest sample, not their mean. Of equal ones the first in reading order gets
    the gradient, NaN never wins, and a bin without samples gives 0.

    The maximum takes up to 2**26 bins a RoI. A sample more than a cell off the map is 0.
    """
    check_pool_mode(pool_mode)
    rois = checked_map_and_rois(input, rois, 5)
    if pool_mode == "avg":
        return mean_roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned)
    scale, sampling = checked_scale("spatial_scale", spatial_scale), checked_sampling(sampling_ratio, aligned)
    return roi_align_max(input, rois, *checked_bins(output_size), scale, *sampling)[0]


def check_pool_mode(pool_mode: str) -> None:
    check_choice("pool_mode", pool_mode, ("avg", "max"))


@operator("roi.roi_align_max", "_ _ _ _, _ 5", kind="roi")
def roi_align_max(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    return empty_roi_align_max_outputs(input, rois, bins_y, bins_x)


@operator("roi.roi_align_max", "K C Y X, K 5, K Y X C", kind="backward")
def roi_align_max_backward(
    grad: Tensor, rois: Tensor, winners: Tensor, shape: Sequence[int], channels_last: bool, scale: float,
    sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    return empty_features(grad, shape, channels_last)


differentiate_maxima(roi_align_max, roi_align_max_backward)
