"""Single boxes: loading them for other kernels, and finding the degenerate ones."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INFINITY = tl.constexpr(math.inf)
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
def load_boxes(first_coordinates, coordinate_stride, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> Boxes:
    """Takes a block of pointers. There is no mask: callers clamp their indices, so spare lanes repeat a real box."""
    step = tl.cast(coordinate_stride, tl.int64)
    x = tl.load(first_coordinates).to(DTYPE)
    y = tl.load(first_coordinates + step).to(DTYPE)
    third = tl.load(first_coordinates + 2 * step).to(DTYPE)
    fourth = tl.load(first_coordinates + 3 * step).to(DTYPE)
    if FORMAT == "xyxy":
        return Boxes(x, y, third, fourth, third - x, fourth - y)
    elif FORMAT == "xywh":
        return Boxes(x, y, x + third, y + fourth, third, fourth)
    else:
        return Boxes(x - 0.5 * third, y - 0.5 * fourth, x + 0.5 * third, y + 0.5 * fourth, third, fourth)


@triton.jit
def _is_finite_interval(low, high) -> tl.tensor:
    return (low > -INFINITY) & (low < high) & (high < INFINITY)


@triton.jit(do_not_specialize=["count", "box_stride", "coordinate_stride"], do_not_specialize_on_alignment=["boxes"])
def degenerate_boxes_kernel(boxes, flags, count, box_stride, coordinate_stride, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Corners are only compared, which integers can do exactly in their own type.
    STORED: tl.constexpr = boxes.dtype.element_ty
    DTYPE: tl.constexpr = tl.float32 if STORED.is_fp16() or STORED.is_bf16() else STORED
    box = load_boxes(boxes + tl.minimum(index, count - 1) * box_stride, coordinate_stride, "xyxy", DTYPE)
    sound = _is_finite_interval(box.x1, box.x2) & _is_finite_interval(box.y1, box.y2)
    tl.store(flags + index, ~sound, index < count)


def degenerate_boxes(boxes: Tensor) -> Tensor:
    count = len(boxes)
    flags = boxes.new_empty(count, dtype=torch.bool)
    if count:
        grid = (triton.cdiv(count, BOXES_PER_PROGRAM),)
        degenerate_boxes_kernel[grid](boxes, flags, count, *boxes.stride(), BOXES_PER_PROGRAM)
    return flags
