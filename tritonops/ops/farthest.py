"""Farthest point sampling. The public functions are in `tritonops.compat.mmcv`."""

import torch
from torch import Tensor

from tritonops._core.wrapper import operator


@operator("points.farthest")
def farthest_points(points: Tensor, samples: int) -> Tensor:
    """[B, N, 3] to [B, samples]."""
    return points.new_empty(points.shape[0], samples, dtype=torch.int32)


@operator("points.farthest")
def farthest_by_distances(distances: Tensor, samples: int) -> Tensor:
    """[B, N, N] to [B, samples]."""
    return distances.new_empty(distances.shape[0], samples, dtype=torch.int32)
