"""Argument checks and result layouts shared by the RoI operators."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_float, checked_int, checked_items
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.sizes import unusual

MAX_SAMPLES = 64  # along a side of a bin: its time, and a reference's memory, grow with the square


def checked_bins(output_size: Any) -> tuple[int, int]:
    """`checked_output_size` for the kernels that keep a table of a RoI's bins, with 32-bit offsets."""
    rows, columns = checked_output_size(output_size)
    if unusual(rows * columns > 2**26, "more than 2**26 bins"):
        raise ValueError(f"output_size must have at most 2**26 bins, got {rows} x {columns}")
    return rows, columns


def checked_map_and_rois(input: Tensor, rois: Tensor, numbers: int) -> Tensor:
    check_pooled_features("input", input)
    rois = checked_rows("rois", rois, numbers)
    if rois.device != input.device:
        check_one_device(("input", "rois"), (input, rois))
    return rois


def _is_dense_float(value: Any) -> bool:
    """Passes the usual tensor sooner than `check_tensor`, which judges all others."""
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in FLOATS


def check_features(name: str, value: Any) -> None:
    if not (_is_dense_float(value) and value.dim() == 4):
        check_tensor(name, value, "N", "C", "H", "W", dtypes=FLOATS)


def is_pooled_map(value: Any) -> bool:
    """For the operators that count cells in float32, which is exact up to 2^24."""
    if not _is_dense_float(value):
        return False
    shape = value.shape
    return len(shape) == 4 and not unusual(
        (shape[2] > 2**24) | (shape[3] > 2**24), "a map over 2**24 cells high or wide"
    )


def check_pooled_features(name: str, value: Any) -> None:
    if not is_pooled_map(value):
        check_features(name, value)
        raise ValueError(f"{name} must be at most {2**24} cells high and wide, got shape {list(value.shape)}")


def checked_rows(name: str, rois: Any, numbers: int) -> Tensor:
    """[K, numbers], cut off from autograd."""
    if not (_is_dense_float(rois) and rois.ndim == 2 and rois.shape[1] == numbers):
        check_tensor(name, rois, "K", numbers)
    return rois.detach() if rois.requires_grad else rois


def checked_rois(name: str, boxes: Any, images: int) -> Tensor:
    """[K, 5] rows of (image index, x1, y1, x2, y2), from such a tensor or from one [L, 4] tensor per image."""
    if isinstance(boxes, Tensor):
        return checked_rows(name, boxes, 5)
    if not isinstance(boxes, list | tuple):
        raise TypeError(f"{name} must be a [K, 5] tensor or a list of [L, 4] tensors, got {type(boxes).__name__}")
    if not boxes:
        raise ValueError(f"{name} must hold one [L, 4] tensor per image, got an empty list")
    if unusual(len(boxes) > images, "more lists of boxes than images"):
        raise ValueError(f"{name} must hold one [L, 4] tensor per image, got {len(boxes)} for a batch of {images}")
    for image, item in enumerate(boxes):
        check_tensor(f"{name}[{image}]", item, "L", 4)
        if item.device != boxes[0].device:
            raise ValueError(f"{name}[{image}] must be on {boxes[0].device} like {name}[0], got {item.device}")
    dtype = compute_dtype(*boxes)  # bfloat16 can't count past 256 images
    index = torch.cat([item.new_full((item.shape[0], 1), image, dtype=dtype) for image, item in enumerate(boxes)])
    return torch.cat([index, torch.cat([item.detach().to(dtype) for item in boxes])], 1)


def checked_output_size(output_size: Any) -> tuple[int, int]:
    """(height, width), from that pair or from one number for both."""
    if type(output_size) is int and 0 < output_size <= 2**16:
        return output_size, output_size
    if type(output_size) is tuple:  # as modules keep it
        sizes: Sequence[Any] = output_size
    elif isinstance(output_size, list | tuple | range) or (
        isinstance(output_size, Tensor | np.ndarray) and output_size.ndim
    ):
        sizes = checked_items("output_size", output_size)
    else:
        sizes = [output_size]
    if len(sizes) not in (1, 2):
        raise ValueError(f"output_size must be an integer or (height, width), got {len(sizes)} values")
    rows, columns = checked_int("output_size", sizes[0], 1), checked_int("output_size", sizes[-1], 1)
    if unusual(rows * columns > 2**32, "more than 2**32 bins"):
        raise ValueError(f"output_size must have at most 2**32 bins, got {rows} x {columns}")
    return rows, columns


def checked_sampling_ratio(value: Any) -> int:
    """Samples along a side of a bin, with 0 for adaptive sampling."""
    if type(value) is int and value <= MAX_SAMPLES:
        return value if value > 0 else 0
    return max(checked_int("sampling_ratio", value, None, MAX_SAMPLES), 0)


def checked_scale(name: str, value: Any) -> float:
    """A finite factor, not negative, from the boxes' coordinates to the map's."""
    return checked_float(name, value, 0, sys.float_info.max)
