"""MMCV's RoIAlign, upright and rotated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from tritonops.ops._rois import checked_output_size
from tritonops.ops.roi_align_max import check_pool_mode, roi_align
from tritonops.ops.roi_align_rotated import roi_align_rotated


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
        check_pool_mode(pool_mode)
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
