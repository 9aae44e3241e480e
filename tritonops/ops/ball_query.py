"""The points within a radius of each centre. The public function is in `tritonops.compat.mmcv`."""

import torch
from torch import Tensor

from tritonops._core.wrapper import operator


@operator("points.ball_query")
def ball_query(points: Tensor, centres: Tensor, min_radius: float, max_radius: float, samples: int) -> Tensor:
    """[B, N, 3] and [B, M, 3] to [B, M, samples]."""
    return points.new_empty(*centres.shape[:2], samples, dtype=torch.int32)


@operator("points.ball_query")
def stacked_ball_query(
    points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor, min_radius: float, max_radius: float,
    samples: int,
) -> Tensor:  # fmt: skip
    """[N, 3] and [M, 3], which the counts [B] divide into clouds, to [M, samples]."""
    return points.new_empty(centres.shape[0], samples, dtype=torch.int32)
