"""The nearest points to each centre. The public functions are in `tritonops.compat.mmcv`."""

import torch
from torch import Tensor

from tritonops._core.wrapper import operator


@operator("points.nearest")
def knn(points: Tensor, centres: Tensor, k: int) -> Tensor:
    """[B, N, 3] and [B, M, 3] to [B, k, M]."""
    return points.new_empty(centres.shape[0], k, centres.shape[1], dtype=torch.int32)


@operator("points.nearest")
def three_nn(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """[B, N, 3] and [B, M, 3] to distances and indices, both [B, M, 3]."""
    return centres.new_empty(centres.shape), centres.new_empty(centres.shape, dtype=torch.int32)
