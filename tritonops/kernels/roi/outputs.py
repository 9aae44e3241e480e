"""Empty results, which a declaration and its launcher both make. It doesn't import Triton."""

import torch
from torch import Tensor

from tritonops._core.sizes import unusual


def empty_roi_pool_outputs(input: Tensor, boxes: Tensor, bins_y: int, bins_x: int) -> tuple[Tensor, Tensor]:
    """The maxima, and the cell `y * W + x` of each as [K, bins_y, bins_x, C], with -1 where there is none."""
    count, (_, channels, height, width) = boxes.shape[0], input.shape
    # With room for tiles that overhang the map.
    index = torch.int64 if unusual(height * width >= 2**30, "a map of 2**30 cells") else torch.int32
    maxima = input.new_empty(count, channels, bins_y, bins_x)
    return maxima, input.new_empty(count, bins_y, bins_x, channels, dtype=index)


def empty_roi_align_max_outputs(input: Tensor, rois: Tensor, bins_y: int, bins_x: int) -> tuple[Tensor, Tensor]:
    """The maxima, and as [K, bins_y, bins_x, C] the place of each among its bin's samples on the map, or -1."""
    count, (_, channels, height, width) = rois.shape[0], input.shape
    many = unusual((2 * height + 64) * (2 * width + 64) >= 2**31, "a map of 2**29 cells")
    maxima = input.new_empty(count, channels, bins_y, bins_x)
    return maxima, input.new_empty(count, bins_y, bins_x, channels, dtype=torch.int64 if many else torch.int32)
