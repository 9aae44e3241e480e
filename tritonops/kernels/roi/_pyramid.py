"""Hands all levels of a feature pyramid to one launch, as tuples with an item for each, and finds a RoI's level."""

from collections.abc import Sequence
from typing import TypeVar

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.roi._rois import load_roi, scaling_error

Level = TypeVar("Level")
Layout = TypeVar("Layout")


def relative_scales(scales: Sequence[float]) -> tuple[float, ...]:
    """Floats in a tuple arrive as float32, which holds these powers of two exactly."""
    return (1.0,) if len(scales) == 1 else (1.0, *[scale / scales[0] for scale in scales[1:]])


def alike_levels(
    levels: tuple[Level, ...], maps: Sequence[Tensor], layouts: Sequence[Layout]
) -> list[tuple[Layout, tuple[Level, ...], int]]:
    """For each type and layout, usually one: the layout, the levels to launch with, and a bit for each real one."""
    if len(levels) == 1:
        return [(layouts[0], levels, 1)]
    kinds = [(maps[level].dtype, layout) for level, layout in enumerate(layouts)]
    if kinds.count(kinds[0]) == len(kinds):
        return [(layouts[0], levels, (1 << len(kinds)) - 1)]
    launches = []
    for kind in dict.fromkeys(kinds):
        stand_in = levels[kinds.index(kind)]
        chosen = tuple(level if own == kind else stand_in for level, own in zip(levels, kinds, strict=True))
        launches.append((kind[1], chosen, sum(1 << level for level, own in enumerate(kinds) if own == kind)))
    return launches


@triton.jit
def pick(values, level) -> tl.tensor:
    value = values[0]
    for other in tl.static_range(1, len(values)):
        value = tl.where(level == other, values[other], value)
    return value


@triton.jit
def pick_field(rows, level, FIELD: tl.constexpr) -> tl.tensor:
    value = rows[0][FIELD]
    for other in tl.static_range(1, len(rows)):
        value = tl.where(level == other, rows[other][FIELD], value)
    return value


@triton.jit
def load_roi_on_level(rois, roi, images, scale, scales, split_area) -> tuple[tl.tensor, ...]:
    """A RoI's level, followed by what `load_roi` gives there. The first level's `scale` and the corners are pairs."""
    DTYPE: tl.constexpr = scale[0].dtype
    row, stride = rois.data + roi * rois.row_stride, rois.column_stride.to(tl.int64)
    level = tl.zeros_like(roi).to(tl.int32)
    if len(scales) > 1:
        width = tl.load(row + 3 * stride).to(DTYPE) - tl.load(row + stride).to(DTYPE)
        height = tl.load(row + 4 * stride).to(DTYPE) - tl.load(row + 2 * stride).to(DTYPE)
        for _ in tl.static_range(1, len(scales)):
            level += (width * height >= split_area).to(tl.int32)
            split_area *= 4
    own_scale = scale[0] * pick(scales, level), scale[1] * pick(scales, level)
    image, x1, y1, x2, y2, valid, fill = load_roi(rois, roi, images, own_scale[0], DTYPE)
    left, top = (x1, scaling_error(rois, roi, 1, own_scale, valid)), (y1, scaling_error(rois, roi, 2, own_scale, valid))
    right = x2, scaling_error(rois, roi, 3, own_scale, valid)
    bottom = y2, scaling_error(rois, roi, 4, own_scale, valid)
    return level, image, left, top, right, bottom, valid, fill
