"""Loading RoIs. No number in one becomes an address or a loop count before it has been classed here."""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite
from tritonops.kernels.common.exact import multiple


@triton.jit
def load_roi(rois, roi, images, scale, DTYPE: tl.constexpr, extra=None) -> tuple[tl.tensor, ...]:
    """Row `roi` of the matrix `rois`, or a block of rows, as `image, x1, y1, x2, y2, valid, fill`.

    `image` is int64, and the corners are in `DTYPE`, times `scale`. All five are 0 unless the RoI is `valid`, and the
    operator must then output `fill` and add no gradient. `fill` is 0 for padding, a RoI with a negative image index.
    It is NaN if the index is NaN or past the batch, or if the scaled width or height is not finite.
    `extra` is added to the second corner before it is scaled.
    """
    row, column_stride = rois.data + roi * rois.row_stride, rois.column_stride
    index = tl.load(row).to(DTYPE)
    row += column_stride
    x1 = tl.load(row).to(DTYPE) * scale
    row += column_stride
    y1 = tl.load(row).to(DTYPE) * scale
    row += column_stride
    x2 = tl.load(row).to(DTYPE)
    row += column_stride
    y2 = tl.load(row).to(DTYPE)
    if extra is not None:
        x2, y2 = x2 + extra, y2 + extra
    x2, y2 = x2 * scale, y2 * scale

    valid = (index >= 0) & (index < images) & all_finite((x2 - x1, y2 - y1))
    fill = tl.where(valid | (index < 0), 0.0, float("nan")).to(DTYPE)
    image = tl.where(valid, index, 0).to(tl.int64)
    x1, y1, x2, y2 = tl.where(valid, x1, 0), tl.where(valid, y1, 0), tl.where(valid, x2, 0), tl.where(valid, y2, 0)
    return image, x1, y1, x2, y2, valid, fill


@triton.jit
def scaling_error(rois, roi, column, scale, valid) -> tl.tensor:
    """What `load_roi` rounds away from one coordinate, given the `scale` as a pair."""
    number = tl.load(rois.data + roi * rois.row_stride + rois.column_stride.to(tl.int64) * column)
    return tl.where(valid, multiple(scale, number.to(scale[0].dtype))[1], 0)
