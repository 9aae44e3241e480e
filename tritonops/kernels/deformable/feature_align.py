"""Adds to each cell of a map the samples at its box's centre, and perhaps its corners, as in R3Det.

A first launch turns each sample into the key and the four factors of `_runs`. Forward reads by those, and backward
hands them to deformable convolution's gather.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.outputs import empty_features, is_channels_last
from tritonops.kernels.common.arithmetic import all_finite, cdiv, rounded, sin_cos
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Maps
from tritonops.kernels.deformable._deform_conv_gather import gather_map_gradient
from tritonops.kernels.deformable._deform_conv_samples import Sizes
from tritonops.kernels.roi._layout import last_axis_first, load_cells

CELLS, CHANNELS = tl.constexpr(128), tl.constexpr(16)


@kernel()
def box_samples_kernel(keys, factors, boxes, sizes, points, scale: tl.float64) -> None:
    """`boxes` are viewed as [N, 5, H, W]. The first of their numbers is a row. Positions are found in float64."""
    sample = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    live, cell, point = sample < sizes.samples, sample // points, sample % points
    line, image = cell // sizes.width, (cell // sizes.width // sizes.height).to(tl.int64)
    at = boxes.data + image * boxes.image_stride + (line % sizes.height).to(tl.int64) * boxes.y_stride
    at += (cell % sizes.width).to(tl.int64) * boxes.x_stride
    stride, factor = boxes.channel_stride.to(tl.int64), rounded(scale, tl.float64)
    y, x = tl.load(at, live, 0).to(tl.float64) * factor, tl.load(at + stride, live, 0).to(tl.float64) * factor
    if points > 1:
        corner = live & (point > 0)
        along = tl.load(at + 2 * stride, corner, 0).to(tl.float64) * factor * tl.where(point & 2 != 0, -0.5, 0.5)
        across = tl.load(at + 3 * stride, corner, 0).to(tl.float64) * factor * tl.where(point > 2, -0.5, 0.5)
        sin, cos = sin_cos(tl.load(at + 4 * stride, corner, 0))
        y, x = y + sin * along + cos * across, x + cos * along - sin * across

    counts = (y >= -1) & (y <= sizes.height) & (x >= -1) & (x <= sizes.width)
    top, lower = _cell_and_fraction(tl.where(counts, y, 0), sizes.height, factors.dtype.element_ty)
    left, right = _cell_and_fraction(tl.where(counts, x, 0), sizes.width, factors.dtype.element_ty)
    tl.store(
        keys + sample, tl.where(counts, (image * (sizes.height + 1) + top + 1) * (sizes.width + 1) + left + 1, -1), live
    )
    shares = (1 - lower) * (1 - right), (1 - lower) * right, lower * (1 - right), lower * right
    otherwise = tl.where(all_finite((y, x)), 0.0, float("nan"))
    for i in tl.static_range(4):
        tl.store(factors + 4 * sample.to(tl.int64) + i, tl.where(counts, shares[i], otherwise), live)


@triton.jit
def _cell_and_fraction(position, size, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    position = tl.minimum(tl.maximum(position, 0), (size - 1).to(tl.float64))
    return tl.floor(position).to(tl.int32), (position - tl.floor(position)).to(DTYPE)


@kernel()
def feature_align_kernel(out, maps, keys, factors, sizes, points, CHANNELS_LAST: tl.constexpr) -> None:
    DTYPE: tl.constexpr = factors.dtype.element_ty
    height, width, cells = sizes.height, sizes.width, sizes.samples // points
    block, start = list_and_start(cells, CELLS)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    cell = tl.minimum(start + tl.arange(0, CELLS)[None, None, :], cells - 1)
    line = cell // width
    image = (line // height).to(tl.int64)
    planes = maps.data + tl.minimum(channel, sizes.channels - 1) * maps.channel_stride
    own = image * maps.image_stride + (line % height).to(tl.int64) * maps.y_stride
    total = load_cells(planes, own + (cell % width).to(tl.int64) * maps.x_stride, cell >= 0, DTYPE, CHANNELS_LAST)
    point = 0
    while point < points:
        sample = cell.to(tl.int64) * points + point
        key = tl.maximum(tl.load(keys + sample), 0)
        top, left = (key // (width + 1) % (height + 1) - 1).to(tl.int64), (key % (width + 1) - 1).to(tl.int64)
        first = image * maps.image_stride + top * maps.y_stride + left * maps.x_stride
        for i in tl.static_range(4):
            factor, source = (
                tl.load(factors + 4 * sample + i),
                first + maps.y_stride * (i // 2) + maps.x_stride * (i % 2),
            )
            total = tl.fma(load_cells(planes, source, factor > 0, DTYPE, CHANNELS_LAST), factor, total)
        point += 1
    target = image * (sizes.channels - 1) * height * width + cell
    wanted = (channel < sizes.channels) & (start + tl.arange(0, CELLS)[None, None, :] < cells)
    tl.store(last_axis_first(out + channel * height * width, target), total, wanted)


def _samples(like: Tensor, boxes: Tensor, scale: float, points: int) -> tuple[Tensor, Tensor, Sizes]:
    images, channels, height, width = like.shape
    sizes = Sizes(images * height * width * points, channels, channels, images, height, width, channels)
    few = images * (height + 1) * (width + 1) < 2**30
    keys = like.new_empty(sizes.samples, dtype=torch.int32 if few else torch.int64)
    factors = like.new_empty(sizes.samples, 4, dtype=compute_dtype(like, boxes))
    image_stride, y_stride, x_stride, number_stride = boxes.stride()
    numbers = Maps(boxes, image_stride, number_stride, y_stride, x_stride)
    box_samples_kernel.launch((cdiv(sizes.samples, CELLS.value),), keys, factors, numbers, sizes, points, scale)
    return keys, factors, sizes


def rotated_feature_align(features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    out = features.new_empty(features.shape)
    if out.numel():
        keys, factors, sizes = _samples(features, boxes, scale, points)
        feature_align_kernel.launch(
            list_grid(cdiv(sizes.channels, CHANNELS.value), sizes.samples // points, CELLS.value), out,
            Maps(features, *features.stride()), keys, factors, sizes, points, is_channels_last(features),
        )  # fmt: skip
    return out


def rotated_feature_align_backward(
    grad: Tensor, boxes: Tensor, channels_last: bool, scale: float, points: int
) -> Tensor:
    result = empty_features(grad, grad.shape, channels_last)
    if not result.numel():
        return result
    keys, factors, sizes = _samples(grad, boxes, scale, points)
    by_sample = factors.new_empty(sizes.images, sizes.height, sizes.width, points, sizes.channels)
    by_sample.copy_(grad.permute(0, 2, 3, 1).unsqueeze(3))
    gather_map_gradient(result.copy_(grad), by_sample, keys, factors, sizes, add=True)
    return result
