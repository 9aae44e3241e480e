"""MMCV's RoIAlign, upright and rotated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from tritonops._core.checks import check_choice, check_one_device, checked_flag
from tritonops._core.sizes import unusual
from tritonops.ops import roi_align as upright
from tritonops.ops import roi_align_rotated as rotated
from tritonops.ops._rois import check_pooled_features, checked_output_size, checked_rows, checked_scale
from tritonops.ops.roi_align_max import roi_align_max


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """`mmcv.ops.roi_align`: `tritonops.roi_align` of `rois` `[K, 5]`, aligned by default.

    With `pool_mode="max"` a bin gives its largest sample, not their mean. Of equal ones the first in reading order gets
    the gradient, NaN never wins, and a bin without samples gives 0.
    """
    _check_pool_mode(pool_mode)
    rois = checked_map_and_rois(input, rois, 5)
    if pool_mode == "avg":
        return upright.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned)
    scale, sampling = checked_scale("spatial_scale", spatial_scale), upright.checked_sampling(sampling_ratio, aligned)
    return roi_align_max(input, rois, *checked_bins(output_size), scale, *sampling)[0]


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
    return rotated.roi_align_rotated(
        input,
        checked_map_and_rois(input, rois, 6),
        checked_output_size(output_size),
        checked_scale("spatial_scale", spatial_scale),
        *upright.checked_sampling(sampling_ratio, aligned),
        checked_flag("clockwise", clockwise),
    )


def _with_older_names(init: Callable[..., None]) -> Callable[..., None]:
    """MMRotate's configs still use MMCV's former keywords."""

    @functools.wraps(init)
    def renaming(*args: Any, **kwargs: Any) -> None:
        for old, new in ("out_size", "output_size"), ("sample_num", "sampling_ratio"):
            if old in kwargs and new in kwargs:
                raise TypeError(f"{old} is an older name of {new}; pass only one")
            if old in kwargs:
                kwargs[new] = kwargs.pop(old)
        init(*args, **kwargs)

    return renaming


class RoIAlign(nn.Module):
    """`roi_align` as a module. `use_torchvision` chooses between equal results, so it has no effect."""

    @_with_older_names
    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__()
        _check_pool_mode(pool_mode)
        self.output_size = checked_output_size(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)
        self.pool_mode, self.aligned, self.use_torchvision = pool_mode, aligned, use_torchvision

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        options = self.spatial_scale, self.sampling_ratio, self.pool_mode, self.aligned
        return roi_align(input, rois, self.output_size, *options)

    def extra_repr(self) -> str:
        return _settings(self, "pool_mode")


class RoIAlignRotated(nn.Module):
    """`roi_align_rotated` as a module."""

    @_with_older_names
    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = checked_output_size(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)
        self.aligned, self.clockwise = aligned, clockwise

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        options = self.spatial_scale, self.sampling_ratio, self.aligned, self.clockwise
        return roi_align_rotated(input, rois, self.output_size, *options)

    def extra_repr(self) -> str:
        return _settings(self, "clockwise")


def _settings(module: nn.Module, last: str) -> str:
    names = "output_size", "spatial_scale", "sampling_ratio", "aligned", last
    return ", ".join(f"{name}={getattr(module, name)}" for name in names)


def _check_pool_mode(pool_mode: str) -> None:
    check_choice("pool_mode", pool_mode, ("avg", "max"))


def checked_bins(output_size: Any) -> tuple[int, int]:
    """`checked_output_size` for the kernels that keep a table of a RoI's bins, with 32-bit offsets."""
    rows, columns = checked_output_size(output_size)
    if unusual(rows * columns > 2**26, "more than 2**26 bins"):
        raise ValueError(f"output_size must have at most 2**26 bins, got {rows} x {columns}")
    return rows, columns


def checked_map_and_rois(input: Tensor, rois: Tensor, numbers: int) -> Tensor:
    check_pooled_features("input", input)
    rois = checked_rows("rois", rois, numbers)
    if rois.device != input.device:
        check_one_device(("input", "rois"), (input, rois))
    return rois
