"""Single boxes: loading them for other kernels, and finding the degenerate ones."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._math import INFINITY, cdiv, maximum, minimum
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

BOXES_PER_PROGRAM = 256


class Boxes(NamedTuple):
    """A block of boxes in registers. The sides are kept because a format that states them has them exactly."""

    x1: Any
    y1: Any
    x2: Any
    y2: Any
    width: Any
    height: Any


@triton.jit
def load_four(first, stride, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A box's numbers, or its deltas, from a block of pointers to the first of them."""
    step = tl.cast(stride, tl.int64)
    return (
        tl.load(first, mask).to(DTYPE),
        tl.load(first + step, mask).to(DTYPE),
        tl.load(first + 2 * step, mask).to(DTYPE),
        tl.load(first + 3 * step, mask).to(DTYPE),
    )


@triton.jit
def load_corners(first, stride, mask, unordered, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """x1, y1, x2 and y2. If the scalar `unordered` isn't 0, the ends of each side are put in order."""
    x1, y1, x2, y2 = load_four(first, stride, mask, DTYPE)
    if unordered != 0:
        x1, y1, x2, y2 = minimum(x1, x2), minimum(y1, y2), maximum(x1, x2), maximum(y1, y2)
    return x1, y1, x2, y2


@triton.jit
def load_boxes(first_coordinates, coordinate_stride, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> Boxes:
    """Takes a block of pointers. There is no mask: callers clamp their indices, so spare lanes repeat a real box."""
    x, y, third, fourth = load_four(first_coordinates, coordinate_stride, None, DTYPE)
    if FORMAT == "xyxy":
        return Boxes(x, y, third, fourth, third - x, fourth - y)
    elif FORMAT == "xywh":
        return Boxes(x, y, x + third, y + fourth, third, fourth)
    else:
        return Boxes(x - 0.5 * third, y - 0.5 * fourth, x + 0.5 * third, y + 0.5 * fourth, third, fourth)


@triton.jit
def _is_finite_interval(low, high) -> tl.tensor:
    return (low > -INFINITY) & (low < high) & (high < INFINITY)


@kernel()
def degenerate_boxes_kernel(boxes, flags, count, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Corners are only compared, which integers can do exactly in their own type.
    STORED: tl.constexpr = boxes.data.dtype.element_ty
    DTYPE: tl.constexpr = tl.float32 if STORED.is_fp16() or STORED.is_bf16() else STORED
    box = load_boxes(boxes.data + tl.minimum(index, count - 1) * boxes.row_stride, boxes.column_stride, "xyxy", DTYPE)
    sound = _is_finite_interval(box.x1, box.x2) & _is_finite_interval(box.y1, box.y2)
    tl.store(flags + index, ~sound, index < count)


def degenerate_boxes(boxes: Tensor) -> Tensor:
    count = boxes.shape[0]
    flags = boxes.new_empty(count, dtype=torch.bool)
    if count:
        grid = (cdiv(count, BOXES_PER_PROGRAM),)
        degenerate_boxes_kernel.launch(grid, Matrix(boxes, *boxes.stride()), flags, count, BOXES_PER_PROGRAM)
    return flags
