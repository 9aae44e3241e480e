"""Hands all levels of a feature pyramid to one launch, and finds a RoI's level.

A launch takes a tuple of maps and a tuple of rows of integers, one of each for every level.
"""

from collections.abc import Iterator, Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._math import rounded
from tritonops.kernels._rois import load_roi
from tritonops.ops._rois import is_channels_last


def packed(*numbers: int) -> tuple[int, ...]:
    """Triton specialises on a tuple's ones and multiples of 16 whatever it is told, so these are odd and negative."""
    return tuple(-2 * number - 1 for number in numbers)


@triton.jit
def unpacked(number) -> tl.tensor:
    return -number >> 1


def relative_scales(scales: Sequence[float]) -> tuple[float, ...]:
    """Floats in a tuple arrive as float32, which holds these powers of two exactly."""
    return (1.0, *(scale / scales[0] for scale in scales[1:]))


def alike_levels(maps: Sequence[Tensor]) -> Iterator[tuple[tuple[Tensor, ...], int]]:
    """For each type and layout, of which there is usually one: the maps to launch with, and a bit for each real one."""
    kinds = [(level.dtype, is_channels_last(level)) for level in maps]
    for kind in dict.fromkeys(kinds):
        stand_in = maps[kinds.index(kind)]
        chosen = tuple(level if own == kind else stand_in for level, own in zip(maps, kinds, strict=True))
        yield chosen, sum(1 << level for level, own in enumerate(kinds) if own == kind)


@triton.jit
def pick(values, level) -> tl.tensor:
    value = values[0]
    for other in tl.static_range(1, len(values)):
        value = tl.where(level == other, values[other], value)
    return value


@triton.jit
def unpack(rows, level, COLUMN: tl.constexpr) -> tl.tensor:
    """One of the numbers that were `packed` into the row of `level`."""
    value = rows[0][COLUMN]
    for other in tl.static_range(1, len(rows)):
        value = tl.where(level == other, rows[other][COLUMN], value)
    return unpacked(value)


@triton.jit
def load_roi_on_level(row, stride, images, scale, scales, split_area, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A RoI's level, followed by what `load_roi` gives at that level's scale."""
    level = tl.zeros((), tl.int32)
    if len(scales) > 1:
        width = tl.load(row + 3 * stride).to(DTYPE) - tl.load(row + stride).to(DTYPE)
        height = tl.load(row + 4 * stride).to(DTYPE) - tl.load(row + 2 * stride).to(DTYPE)
        threshold = rounded(split_area, DTYPE)
        for _ in tl.static_range(1, len(scales)):
            level += (width * height >= threshold).to(tl.int32)
            threshold *= 4
    level_scale = rounded(scale, DTYPE) * pick(scales, level)
    image, x1, y1, x2, y2, valid, fill = load_roi(row, stride, images, level_scale, DTYPE)
    return level, image, x1, y1, x2, y2, valid, fill
