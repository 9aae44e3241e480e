"""Whether one axis-aligned box suppresses another. The greedy core itself knows no geometry.

A table holds an image's boxes as FIELDS rows of `pitch` values: x1, y1, x2, y2 and area. With INCLUSIVE, the second
corner is a pixel inside the box, so every side is one longer.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite, divide

FIELDS = tl.constexpr(5)
FAR = tl.constexpr(2.0**49)
MARGIN = tl.constexpr(2.0**-18)
STEP = tl.constexpr(8)


@triton.jit
def side(low, high, INCLUSIVE: tl.constexpr) -> tl.tensor:
    return high - low + 1 if INCLUSIVE else high - low


@triton.jit
def upright_entries(corners, INCLUSIVE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A box that can overlap nothing becomes one inverted box, which needs no further care."""
    x1, y1, x2, y2 = corners
    width, height = side(x1, x2, INCLUSIVE), side(y1, y2, INCLUSIVE)
    real = all_finite(corners) & (width > 0) & (height > 0)
    x1, y1, x2, y2 = (
        tl.where(real, x1, FAR),
        tl.where(real, y1, FAR),
        tl.where(real, x2, -FAR),
        tl.where(real, y2, -FAR),
    )
    return x1, y1, x2, y2, tl.where(real, width * height, 1)


@triton.jit
def store_entries(at, pitch, entries, mask) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(at + field * pitch, entries[field], mask)


@triton.jit
def load_entries(at, pitch, mask=None) -> tuple[tl.tensor, ...]:
    corners = tl.load(at, mask), tl.load(at + pitch, mask), tl.load(at + 2 * pitch, mask), tl.load(at + 3 * pitch, mask)
    return corners + (tl.load(at + 4 * pitch, mask),)


@triton.jit
def _compare(table, pitch, rows, box, INCLUSIVE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The width and height, unclamped, that the boxes at `rows` share with `box`, and their own areas, as columns."""
    x1, y1, x2, y2, area = load_entries(table + rows, pitch)
    width = side(tl.maximum(x1[:, None], box[0]), tl.minimum(x2[:, None], box[2]), INCLUSIVE)
    height = side(tl.maximum(y1[:, None], box[1]), tl.minimum(y2[:, None], box[3]), INCLUSIVE)
    return width, height, area[:, None]


@triton.jit
def as_bits(flags) -> tl.tensor:
    return tl.sum(tl.where(flags, 1 << tl.arange(0, STEP)[:, None], 0), 0, keep_dims=True).to(tl.uint32)


@triton.jit
def _sign_bits(values) -> tl.tensor:
    """`as_bits(values < 0)` in half the instructions, except at zero."""
    WIDTH: tl.constexpr = values.dtype.primitive_bitwidth
    signs = (values.to(tl.uint64 if WIDTH == 64 else tl.uint32, bitcast=True) >> (WIDTH - 1)).to(tl.uint32)
    return tl.sum(signs << tl.arange(0, STEP)[:, None].to(tl.uint32), 0, keep_dims=True)


@triton.jit
def suppressor_bits(slots, first, columns, threshold, LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr) -> tl.tensor:
    """For each box at `columns` [1, C], a word whose bit i says that its IoU with box `first + i` is above `threshold`.

    IoU > t is intersection > t / (1 + t) * (area + area), which needs no division. Rounding moves the difference of
    the two sides by less than MARGIN of either box's area, so further from zero than that its sign is the exact
    verdict, provided that nothing overflows or underflows. In the rare other case the word is redone with division.
    """
    table, labels, pitch = slots.table, slots.labels, slots.pitch
    box = load_entries(table + columns, pitch)
    if LABELLED:
        label = tl.load(labels + columns)
    share = threshold / (1 + threshold)
    word = tl.zeros(columns.shape, tl.uint32)
    closest = tl.full(columns.shape, float("inf"), threshold.dtype)
    for bit in tl.range(0, 32, STEP):
        rows = first + bit + tl.arange(0, STEP)
        width, height, area = _compare(table, pitch, rows, box, INCLUSIVE)
        # A negative height needs no clamp: it only raises the shortfall.
        shortfall = tl.fma(-tl.maximum(width, 0), height, tl.fma(share, area, share * box[4]))
        if LABELLED:
            shortfall = tl.where(tl.load(labels + rows)[:, None] == label, shortfall, float("inf"))
        word |= _sign_bits(shortfall) << bit
        closest = tl.minimum(closest, tl.min(tl.abs(shortfall), 0, keep_dims=True))

    reach = tl.maximum(tl.maximum(tl.abs(box[0]), tl.abs(box[1])), tl.maximum(tl.abs(box[2]), tl.abs(box[3])))
    certain = (closest > box[4] * MARGIN) & (reach <= FAR) & (box[4] * FAR * FAR > 1)
    if tl.min(certain.to(tl.int32)) == 0 or threshold < MARGIN:
        word = tl.zeros_like(word)
        for bit in tl.range(0, 32, STEP):
            rows = first + bit + tl.arange(0, STEP)
            width, height, area = _compare(table, pitch, rows, box, INCLUSIVE)
            intersection = tl.maximum(width, 0) * tl.maximum(height, 0)
            hit = divide(intersection, area + box[4] - intersection) > threshold
            if LABELLED:
                hit &= tl.load(labels + rows)[:, None] == label
            word |= as_bits(hit) << bit
    return word
