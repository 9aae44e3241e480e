"""Position-sensitive RoI pooling: each bin averages its own group of channels, as in R-FCN.

The four functions differ only in where a bin lies and which points of it count, so they are rules of one operator.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from tritonops._core.checks import check_one_device, check_tensor, checked_flag, checked_float, checked_int
from tritonops._core.dtypes import FLOATS
from tritonops._core.outputs import empty_features, is_channels_last
from tritonops._core.wrapper import operator
from tritonops.ops._rois import (
    MAX_SAMPLES,
    check_pooled_features,
    checked_output_size,
    checked_rois,
    checked_sampling_ratio,
    checked_scale,
)

MAX_SPLIT = 2**15  # bins, groups or parts along one side: kernels multiply two such numbers in int32

# A traced module records the call, since its checks need real tensors.
fx.wrap("ps_roi_pool")
fx.wrap("ps_roi_align")


def ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """Position-sensitive pooling of whole cells.

    Each bin is the mean of its cells in that bin's own channels, with the RoI's corners rounded to whole cells.

    A bin without cells gives 0. As in torchvision, no bin holds the map's last row or column.

    Args:
        input: [N, D * height * width, H, W]. Output (d, i, j) reads channel `(d * height + i) * width + j`.
        boxes: [K, 5] as (image index, x1, y1, x2, y2), or one [L, 4] tensor per image. A RoI with a negative index
            gives zeros; one with an index past the batch or a non-finite corner gives NaN.
        output_size: The number of bins, as (height, width) or one number for both.
        spatial_scale: The factor from the boxes' coordinates to the map's.

    Returns:
        [K, D, height, width], in the type of `input`, and differentiable in it.
    """
    return _as_torchvision("ps_roi_pool", input, boxes, output_size, spatial_scale, 0)


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Position-sensitive pooling of bilinear samples.

    Each bin is the mean of a grid of samples in that bin's own channels. Cell centres are at k + 0.5.

    Args:
        input: [N, D * height * width, H, W], as for `ps_roi_pool`.
        boxes: [K, 5] or one [L, 4] tensor per image, as for `ps_roi_pool`.
        output_size: The number of bins, as (height, width) or one number for both.
        spatial_scale: The factor from the boxes' coordinates to the map's.
        sampling_ratio: Samples along each side of a bin, up to 64. If not positive, the side's length rounded up, so
            that an empty or inverted RoI has none and gives 0.

    Returns:
        [K, D, height, width], in the type of `input`, and differentiable in it.
    """
    samples = checked_sampling_ratio(sampling_ratio)
    return _as_torchvision("ps_roi_align", input, boxes, output_size, spatial_scale, samples)


def psroi_pooling(
    data: Tensor, rois: Tensor, spatial_scale: float, output_dim: int, pooled_size: int, group_size: int = 0
) -> Tensor:
    """MXNet's `PSROIPooling`: the mean of each bin's cells. Corners are rounded before scaling, and are inclusive.

    Args:
        data: [N, output_dim * G * G, H, W]. Output (d, i, j) reads channel `(d * G + i * G // P) * G + j * G // P`.
        rois: [K, 5] as (image index, x1, y1, x2, y2), with padding and faulty rows as for `ps_roi_pool`.
        spatial_scale: The factor from the RoIs' coordinates to the map's, in [0, 1].
        output_dim: The number of output channels.
        pooled_size: P, the number of bins along each side.
        group_size: G, the number of channel groups along each side. 0 means P.

    Returns:
        [K, output_dim, P, P], in the type of `data`, and differentiable in it.
    """
    bins = _checked_split("pooled_size", pooled_size, 1)
    groups = _checked_split("group_size", group_size) or bins
    _check_mxnet_tensors(data, rois, checked_int("output_dim", output_dim, 1), groups)
    scale = checked_float("spatial_scale", spatial_scale, 0, 1)
    return ps_roi(data, rois.detach(), None, "psroi_pooling", [bins, bins], [groups, groups], scale, 0, 0.0)


def deformable_psroi_pooling(
    data: Tensor,
    rois: Tensor,
    trans: Tensor | None,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    no_trans: bool = False,
) -> Tensor:
    """MXNet's `DeformablePSROIPooling`: position-sensitive pooling with shifted bins.

    Each bin averages those of its samples that are on the map.

    Args:
        data: [N, output_dim * G * G, H, W], as for `psroi_pooling`.
        rois: [K, 5], as for `psroi_pooling`.
        trans: [K, 2 * classes, Q, Q], an (x, y) offset for each class and part. The classes divide `output_dim`
            evenly. A bin whose offset isn't finite gives NaN and no gradient. Ignored, and may be None, with
            `no_trans`.
        spatial_scale: The factor from the RoIs' coordinates to the map's, in [0, 1].
        output_dim: The number of output channels.
        group_size: G, the number of channel groups along each side.
        pooled_size: P, the number of bins along each side.
        part_size: Q. Bin (i, j) takes the offset of part `(i * Q // P, j * Q // P)`. 0 means P.
        sample_per_part: Bilinear samples along each side of a bin, starting at its corner. At most 64.
        trans_std: The shift for an offset of 1, as a fraction of the RoI's size, in [0, 1].
        no_trans: Whether to leave the bins where they are.

    Returns:
        [K, output_dim, P, P], in the type of `data`. Differentiable in `data` and `trans`.
    """
    sizes = output_dim, group_size, pooled_size, part_size, sample_per_part
    return ps_roi(*checked_deformable(data, rois, trans, spatial_scale, *sizes, trans_std, no_trans))


def checked_deformable(
    data: Tensor, rois: Tensor, trans: Tensor | None, spatial_scale: float, output_dim: int, group_size: int,
    pooled_size: int, part_size: int, sample_per_part: int, trans_std: float, no_trans: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """The operator's arguments."""
    bins, groups = _checked_split("pooled_size", pooled_size, 1), _checked_split("group_size", group_size, 1)
    depth, parts = checked_int("output_dim", output_dim, 1), _checked_split("part_size", part_size) or bins
    _check_mxnet_tensors(data, rois, depth, groups)
    offsets = None if checked_flag("no_trans", no_trans) else _checked_trans(trans, rois.shape[0], depth, parts)
    scale, std = checked_float("spatial_scale", spatial_scale, 0, 1), checked_float("trans_std", trans_std, 0, 1)
    samples = checked_int("sample_per_part", sample_per_part, 1, MAX_SAMPLES)
    return (data, rois.detach(), offsets, "deformable", [bins, bins], [groups, groups], scale, samples, std)


class PSRoIPool(nn.Module):
    """`ps_roi_pool` as a module."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class PSRoIAlign(nn.Module):
    """`ps_roi_align` as a module."""

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__()
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)

    def extra_repr(self) -> str:
        sizes = f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
        return f"{sizes}, sampling_ratio={self.sampling_ratio}"


def _as_torchvision(rule: str, input: Tensor, boxes: Any, output_size: Any, scale: Any, samples: int) -> Tensor:
    check_pooled_features("input", input)
    rois = checked_rois("boxes", boxes, input.shape[0])
    rows, columns = [_checked_split("output_size", size) for size in checked_output_size(output_size)]
    check_one_device(("input", "boxes"), (input, rois))
    if input.shape[1] % (rows * columns):
        raise ValueError(
            f"input must have a multiple of {rows * columns} channels for output_size ({rows}, {columns}), "
            f"got {input.shape[1]}"
        )
    bins = [rows, columns]
    return ps_roi(input, rois, None, rule, bins, bins, checked_scale("spatial_scale", scale), samples, 0.0)


def _check_mxnet_tensors(data: Tensor, rois: Tensor, depth: int, groups: int) -> None:
    check_pooled_features("data", data)
    check_tensor("rois", rois, "K", 5)
    if data.shape[1] != depth * groups * groups:
        raise ValueError(
            f"data must have output_dim * group_size ** 2 = {depth * groups * groups} channels, got {data.shape[1]}"
        )


def _checked_trans(trans: Any, count: int, depth: int, parts: int) -> Tensor:
    check_tensor("trans", trans, count, "2 * classes", parts, parts, dtypes=FLOATS)
    channels = trans.shape[1]
    if channels == 0 or channels % 2 or depth % (channels // 2):
        raise ValueError(
            f"trans must have 2 * classes channels, where classes divides output_dim = {depth}; got {channels}"
        )
    return trans


def _checked_split(name: str, value: Any, low: int = 0) -> int:
    return checked_int(name, value, low, MAX_SPLIT)


@operator("roi.ps_roi", "_ _ _ _, K 5, K _ P P", kind="roi")
def ps_roi(
    data: Tensor, rois: Tensor, trans: Tensor | None,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    """`bins` and `groups` are (down, across). `sampling_ratio` is 0 where the bin's size decides."""
    return data.new_empty(rois.shape[0], data.shape[1] // (groups[0] * groups[1]), *bins)


@operator("roi.ps_roi", "K _ _ _, K 5, K _ P P", kind="backward")
def ps_roi_backward(
    grad: Tensor, rois: Tensor, trans: Tensor | None, shape: Sequence[int], channels_last: bool,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    return empty_features(grad, shape, channels_last)


@operator("roi.ps_roi", "K _ _ _, _ _ _ _, K 5, K _ P P", kind="backward")
def ps_roi_trans_backward(
    grad: Tensor, data: Tensor, rois: Tensor, trans: Tensor,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Tensor:  # fmt: skip
    return trans.new_empty(trans.shape)


def _save_geometry(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    data, rois, trans, *ctx.options = inputs
    ctx.save_for_backward(data if trans is not None and trans.requires_grad else None, rois, trans)
    ctx.shape, ctx.channels_last = data.shape, is_channels_last(data)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, rois, trans = ctx.saved_tensors
    data_grad = trans_grad = None
    if ctx.needs_input_grad[0]:
        data_grad = ps_roi_backward(grad, rois, trans, ctx.shape, ctx.channels_last, *ctx.options)
    if data is not None:
        trans_grad = ps_roi_trans_backward(grad, data, rois, trans, *ctx.options)
    return data_grad, None, trans_grad


ps_roi.register_autograd(_differentiate, _save_geometry)
