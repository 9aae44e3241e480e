"""Single boxes: finding the degenerate ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_boxes
from tritonops.kernels.common.arithmetic import INFINITY, cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

BOXES_PER_PROGRAM = 256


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
