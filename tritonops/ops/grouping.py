"""The features of points, read by index. The public functions are in `tritonops.compat.mmcv`."""

from typing import Any

from torch import Tensor

from tritonops._core.wrapper import operator


@operator("points.grouping")
def gather_points(features: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    """[B, C, N] to [B, C, M]: the sum over the T taps of `indices` and `weights`, both [B, M, T]."""
    return features.new_empty(*features.shape[:2], indices.shape[1])


@operator("points.grouping")
def gather_points_backward(grad: Tensor, indices: Tensor, weights: Tensor | None, points: int) -> Tensor:
    return grad.new_empty(*grad.shape[:2], points)


@operator("points.grouping")
def gather_stacked(features: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor) -> Tensor:
    """[N, C] and [M, S], which the counts [B] divide into clouds, to [M, C, S]."""
    return features.new_empty(indices.shape[0], features.shape[1], indices.shape[1])


@operator("points.grouping")
def gather_stacked_backward(
    grad: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor, points: int
) -> Tensor:
    return grad.new_empty(points, grad.shape[1])


def _differentiate_features(forward: Any, backward: Any, point_axis: int) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])
        ctx.points = inputs[0].shape[point_axis]

    forward.register_autograd(lambda ctx, grad: (backward(grad, *ctx.saved_tensors, ctx.points),), save)


_differentiate_features(gather_points, gather_points_backward, 2)
_differentiate_features(gather_stacked, gather_stacked_backward, 0)
