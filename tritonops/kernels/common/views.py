"""How tensors of any layout reach a kernel: each with its strides, in elements, as one named tuple.

    Matrix(boxes, *boxes.stride())

An optional tensor is `None` as a whole. A stride arrives in 32 bits if it fits, so multiply it by a 64-bit index.
"""

from typing import Any, NamedTuple


class Vector(NamedTuple):
    data: Any
    stride: Any


class Matrix(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any


class Matrices(NamedTuple):
    data: Any
    batch_stride: Any
    row_stride: Any
    column_stride: Any


class Maps(NamedTuple):
    """[N, C, H, W]."""

    data: Any
    image_stride: Any
    channel_stride: Any
    y_stride: Any
    x_stride: Any
