"""Whether one rotated box suppresses another: `_suppression` for rotated boxes.

The core's table holds each box's upright hull, and in its last field the bits of the box's index. So the core moves
entries as it does for upright boxes, while the rectangles stay where they are, in float64 [N, RECTANGLE_FIELDS].
Quadrilaterals go the same way, with their corners in the place of a rectangle.
"""

import triton
import triton.language as tl

from tritonops.kernels.boxes._quadrilaterals import hull_of, load_numbers, quadrilateral_overlap
from tritonops.kernels.boxes._rectangles import Rectangles, hulls_meet, load_rectangles, overlap
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.nms._suppression import STEP, as_bits, load_entries

RECTANGLE_FIELDS = tl.constexpr(8)


@triton.jit
def rotated_entries(
    boxes, stride, mask, index, rectangles, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Loads `boxes`, stores them as `rectangles[index]`, and returns their entries for the table."""
    if FORMAT == "quadrilateral":
        box = load_numbers(boxes, stride, mask, DTYPE)
        hull = hull_of(box)
    else:
        box, hull = load_rectangles(boxes, stride, mask, FORMAT, DTYPE)
    for field in tl.static_range(len(box)):
        tl.store(rectangles + index * RECTANGLE_FIELDS + field, box[field], mask)
    return hull + (index.to(tl.int64 if DTYPE.is_fp64() else tl.int32).to(DTYPE, bitcast=True),)


@triton.jit
def _load_indexed(rectangles, last_field, mask, SHAPE: tl.constexpr) -> tuple:
    DTYPE: tl.constexpr = last_field.dtype
    index = last_field.to(tl.int64 if DTYPE.is_fp64() else tl.int32, bitcast=True)
    at = rectangles + index.to(tl.int64) * RECTANGLE_FIELDS
    if SHAPE == "quadrilateral":
        return load_numbers(at, 1, mask, tl.float64)
    else:
        x, y, cos, sin = tl.load(at, mask), tl.load(at + 1, mask), tl.load(at + 2, mask), tl.load(at + 3, mask)
        return Rectangles(x, y, cos, sin, tl.load(at + 4, mask).to(DTYPE), tl.load(at + 5, mask).to(DTYPE))


@triton.jit
def rotated_suppressor_bits(
    slots, rectangles, first, columns, wanted, threshold, LABELLED: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """`suppressor_bits` for the bits set in `wanted`. Hulls rule most out, then each column takes its next at once."""
    table, labels, pitch = slots.table, slots.labels, slots.pitch
    entry = load_entries(table + columns, pitch)
    if LABELLED:
        label = tl.load(labels + columns)
    pending = tl.zeros(columns.shape, tl.uint32)
    for bit in tl.range(0, 32, STEP):
        rows = first + bit + tl.arange(0, STEP)
        x1, y1, x2, y2, _ = load_entries(table + rows, pitch)
        meet = hulls_meet((x1[:, None], y1[:, None], x2[:, None], y2[:, None]), entry)
        if LABELLED:
            meet &= tl.load(labels + rows)[:, None] == label
        pending |= as_bits(meet) << bit
    pending &= wanted

    box = _load_indexed(rectangles, entry[4], pending != 0, SHAPE)
    word = tl.zeros_like(pending)
    while tl.max(pending) != 0:
        earlier = _load_indexed(
            rectangles, tl.load(table + 4 * pitch + first + lowest_bit(pending)), pending != 0, SHAPE
        )
        rest = pending & (pending - 1)
        if SHAPE == "quadrilateral":
            iou = quadrilateral_overlap(earlier, box, 0).to(threshold.dtype)
        else:
            iou = overlap(earlier, box, "union")
        word |= tl.where(iou > threshold, pending ^ rest, 0)
        pending = rest
    return word
