"""MMCV's RoI max pooling, and deformable RoI pooling."""

from collections.abc import Sequence

from torch import Tensor, nn

from tritonops._core.checks import check_tensor
from tritonops.ops._rois import (
    checked_map_and_rois,
    checked_output_size,
    checked_scale,
)
from tritonops.ops.deform_roi_pool import deform_roi_pool
from tritonops.ops.roi_pool import unrounded_roi_pool


def roi_pool(input: Tensor, rois: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    """`mmcv.ops.roi_pool`: `tritonops.roi_pool` with MMCV's bins. `rois` are `[K, 5]`.

    A RoI reaches from `x1 * spatial_scale` to `(x2 + 1) * spatial_scale`, unrounded, and each bin takes every cell that
    it touches. A RoI without a positive width and height gives zeros.
    """
    return maxima_and_cells(input, rois, output_size, spatial_scale)[0]


def maxima_and_cells(
    input: Tensor, rois: Tensor, output_size: int | Sequence[int], spatial_scale: float
) -> tuple[Tensor, Tensor]:
    rois, (rows, columns) = checked_map_and_rois(input, rois, 5), checked_output_size(output_size)
    return unrounded_roi_pool(input, rois, rows, columns, checked_scale("spatial_scale", spatial_scale))


class RoIPool(nn.Module):
    """`roi_pool` as a module."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = checked_output_size(output_size), float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class DeformRoIPool(nn.Module):
    """`deform_roi_pool` as a module."""

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float = 1.0, sampling_ratio: int = 0, gamma: float = 0.1
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = checked_output_size(output_size), float(spatial_scale)
        self.sampling_ratio, self.gamma = int(sampling_ratio), float(gamma)

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        options = self.spatial_scale, self.sampling_ratio, self.gamma
        return deform_roi_pool(input, rois, offset, self.output_size, *options)


class DeformRoIPoolPack(DeformRoIPool):
    """Pools once without offsets, predicts them from the result, and pools again. They start at zero."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels, self.deform_fc_channels = output_channels, deform_fc_channels
        self.offset_fc = self._predictor(hidden_layers=2, per_bin=2)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        check_tensor("input", input, "N", self.output_channels, "H", "W")
        return self._pool_again(input, rois, super().forward(input, rois).flatten(1))

    def _pool_again(self, input: Tensor, rois: Tensor, pooled: Tensor) -> Tensor:
        return super().forward(input, rois, self.offset_fc(pooled).unflatten(1, (2, *self.output_size)))

    def _predictor(self, hidden_layers: int, per_bin: int) -> nn.Sequential:
        bins, layers = self.output_size[0] * self.output_size[1], nn.Sequential()
        for inputs in [bins * self.output_channels] + [self.deform_fc_channels] * (hidden_layers - 1):
            layers.extend([nn.Linear(inputs, self.deform_fc_channels), nn.ReLU(inplace=True)])
        last = nn.Linear(self.deform_fc_channels, bins * per_bin)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        return layers.append(last)


class ModulatedDeformRoIPoolPack(DeformRoIPoolPack):
    """Also predicts a factor for each bin, which starts at one half."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, output_channels, deform_fc_channels, spatial_scale, sampling_ratio, gamma)
        self.mask_fc = self._predictor(hidden_layers=1, per_bin=1).append(nn.Sigmoid())

    def _pool_again(self, input: Tensor, rois: Tensor, pooled: Tensor) -> Tensor:
        return super()._pool_again(input, rois, pooled) * self.mask_fc(pooled).unflatten(1, (1, *self.output_size))
