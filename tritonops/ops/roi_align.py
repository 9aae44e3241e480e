"""RoIAlign, and the operators that it shares with `multiscale`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from tritonops._core.checks import check_one_device, checked_flag
from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.wrapper import operator
from tritonops.ops import _onnx
from tritonops.ops._rois import (
    check_pooled_features,
    checked_output_size,
    checked_rois,
    checked_sampling_ratio,
    checked_scale,
)

fx.wrap("roi_align")  # a traced module records the call, since its checks need real tensors


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Averages bilinear samples in each bin of each RoI. This is the pooling of Mask R-CNN.

    A box with a negative image index is padding and gives zeros. One with an index past the batch or non-finite
    coordinates gives NaN. Neither adds to the gradient, which repeats bit for bit.

    A list of boxes must not be longer than the batch. For `torch.fx.symbolic_trace`, import this function by name and
    add `torch.fx.wrap("roi_align")` to that file.

    Args:
        input: [N, C, H, W], of any floating-point type and layout.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or a list with one [L, 4] tensor per image.
        output_size: The number of bins, as (height, width) or one number for both.
        spatial_scale: The factor from the boxes' coordinates to those of `input`.
        sampling_ratio: Samples per bin along each axis, up to 64. If not positive, the bin's length in cells,
            rounded up.
        aligned: If true, a cell's centre lies half a cell past its index. If false it lies at its index, and boxes
            are enlarged to at least one cell.

    Returns:
        [K, C, height, width] with the type of `input`. Differentiable in `input`.
    """
    check_pooled_features("input", input)
    rois = checked_rois("boxes", boxes, input.shape[0])
    if rois.device != input.device:
        check_one_device(("input", "boxes"), (input, rois))
    scale = checked_scale("spatial_scale", spatial_scale)
    return _roi_align(input, rois, *checked_output_size(output_size), scale, *checked_sampling(sampling_ratio, aligned))


class RoIAlign(nn.Module):
    """`roi_align` as a module."""

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


def checked_sampling(sampling_ratio: Any, aligned: Any) -> tuple[int, bool]:
    return checked_sampling_ratio(sampling_ratio), checked_flag("aligned", aligned)


@operator("roi.roi_align", "_ _ _ _, _ 5", kind="roi", onnx=_onnx.roi_align)
def _roi_align(
    input: Tensor, rois: Tensor, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    """A pyramid of one level, declared apart because autograd's handling of lists takes as long as the kernel."""
    return input.new_empty(rois.shape[0], input.shape[1], bins_y, bins_x)


@operator("roi.roi_align", "B C _ _, _ 5", kind="roi", onnx=_onnx.pyramid_roi_align)
def pyramid_roi_align(
    features: list[Tensor], rois: Tensor, bins_y: int, bins_x: int,
    scales: list[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    """A RoI goes up one level from the area `split_area` on, and one more at each fourfold of that.

    The scales differ by powers of two. Maps past the last scale get no RoIs, and so a gradient of zeros.
    """
    return features[0].new_empty(rois.shape[0], features[0].shape[1], bins_y, bins_x)


@operator("roi.roi_align", "K _ _ _, K 5, B 0 _ _", kind="backward")
def roi_align_backward(
    grad: Tensor, rois: Tensor, templates: list[Tensor], channels_last: list[bool],
    scales: list[float], split_area: float, sampling_ratio: int, aligned: bool,
) -> list[Tensor]:  # fmt: skip
    """`templates` are [N, 0, H, W]: they stand for the maps, which backward needn't keep alive."""
    return [
        empty_features(template, (template.shape[0], grad.shape[1], *template.shape[2:]), last)
        for template, last in zip(templates, channels_last, strict=True)
    ]


def _template(level: Tensor) -> Tensor:
    images, _, height, width = level.shape
    return level.new_empty(images, 0, height, width)


def _save_pyramid(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    features, rois = inputs[:2]
    ctx.save_for_backward(rois, *map(_template, features))
    ctx.options = ([bool(is_channels_last(level)) for level in features], *inputs[4:])


def _save_map(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    input, rois, _, _, scale, sampling_ratio, aligned = inputs
    ctx.save_for_backward(rois, _template(input))
    ctx.options = [bool(is_channels_last(input))], [scale], 0.0, sampling_ratio, aligned


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor]:
    rois, *templates = ctx.saved_tensors
    return roi_align_backward(grad, rois, templates, *ctx.options)


_roi_align.register_autograd(_gradients, _save_map)
pyramid_roi_align.register_autograd(lambda ctx, grad: (_gradients(ctx, grad),), _save_pyramid)
