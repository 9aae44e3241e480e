"""The features of points, read by index."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.wrapper import operator
from tritonops.ops._clouds import check_count, checked_counts


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """`mmcv.ops.gather_points`: the features of the points that `indices` name.

    Args:
        features: `[B, C, N]`.
        indices: integers `[B, M]`. A negative one gives 0, and one of N or more NaN. Neither passes a gradient.

    Returns:
        `[B, C, M]`. Differentiable in `features`.
    """
    check_lookup(features, indices, "M")
    return _gather_points(features, indices.unsqueeze(2), None)


def grouping_operation(
    features: Tensor, indices: Tensor, features_batch_cnt: Tensor | None = None, indices_batch_cnt: Tensor | None = None
) -> Tensor:
    """`mmcv.ops.grouping_operation`: `gather_points` for a list of indices at each centre.

    Args:
        features: `[B, C, N]`, or stacked clouds `[N, C]`.
        indices: integers `[B, M, S]`, or stacked `[M, S]`, which count from their cloud's start. As in MMCV, a stacked
            one past its cloud gives 0.
        features_batch_cnt: for stacked clouds, the integers `[B]` of points in each.
        indices_batch_cnt: likewise, of centres.

    Returns:
        `[B, C, M, S]`, or stacked `[M, C, S]`. Differentiable in `features`.
    """
    if features_batch_cnt is None and indices_batch_cnt is None:
        check_lookup(features, indices, "M", "S")
        grouped = _gather_points(features, indices.flatten(1).unsqueeze(2), None)
        return grouped.view(*features.shape[:2], *indices.shape[1:])
    counts = checked_stack(features, indices, features_batch_cnt, indices_batch_cnt)
    return gather_stacked(features, indices, *counts)


def checked_stack(
    features: Tensor, indices: Tensor, features_batch_cnt: Tensor | None, indices_batch_cnt: Tensor | None
) -> tuple[Tensor, Tensor]:
    names = "features", "indices", "features_batch_cnt", "indices_batch_cnt"
    counts = checked_counts(names[2:], features_batch_cnt, indices_batch_cnt)
    check_tensor("features", features, "N", "C", dtypes=FLOATS)
    check_tensor("indices", indices, "M", "S", dtypes=INTEGERS)
    check_count("features", features.shape[0], "points")
    check_count("indices", indices.numel(), "elements")
    check_one_device(names, (features, indices, *counts))
    return counts


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """`mmcv.ops.three_interpolate`: weighted sums of the features of three points.

    Args:
        features: `[B, C, N]`.
        indices: integers `[B, M, 3]`. A negative one adds nothing, and one of N or more gives NaN.
        weight: `[B, M, 3]`. As in MMCV, it gets no gradient.

    Returns:
        `[B, C, M]` with the type of `features`. Differentiable in `features`.
    """
    check_lookup(features, indices, "M", 3)
    check_tensor("weight", weight, *indices.shape, dtypes=FLOATS)
    check_one_device(("features", "weight"), (features, weight))
    return _gather_points(features, indices, detached(weight))


def stack_three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """`three_interpolate` of stacked clouds, as in OpenPCDet.

    Args:
        features: `[N, C]`.
        idx: integers `[M, 3]` into all of `features`, as from `stack_three_nn`. A negative one adds nothing, and one of
            N or more gives NaN.
        weight: `[M, 3]`. It gets no gradient.

    Returns:
        `[M, C]` with the type of `features`. Differentiable in `features`.
    """
    check_interpolation(features, idx, weight)
    return interpolate_rows(features, idx, detached(weight))


def check_interpolation(features: Tensor, idx: Tensor, weight: Tensor) -> None:
    check_tensor("features", features, "N", "C", dtypes=FLOATS)
    check_tensor("idx", idx, "M", 3, dtypes=INTEGERS)
    check_tensor("weight", weight, *idx.shape, dtypes=FLOATS)
    check_count("idx", idx.numel(), "elements")
    check_one_device(("features", "idx", "weight"), (features, idx, weight))


def check_lookup(features: Tensor, indices: Tensor, *trailing: Any) -> None:
    check_tensor("features", features, "B", "C", "N", dtypes=FLOATS)
    check_tensor("indices", indices, features.shape[0], *trailing, dtypes=INTEGERS)
    check_count("indices", indices.numel(), "elements")


@operator("points.grouping", "B _ _, B M T, B M T")
def _gather_points(features: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    """[B, C, N] to [B, C, M]: the sum over the T taps of `indices` and `weights`, both [B, M, T]."""
    return features.new_empty(*features.shape[:2], indices.shape[1])


@operator("points.grouping", "B _ M, B M T, B M T", kind="backward")
def gather_points_backward(grad: Tensor, indices: Tensor, weights: Tensor | None, points: int) -> Tensor:
    return grad.new_empty(*grad.shape[:2], points)


@operator("points.grouping", "_ _, _ _, B, B")
def gather_stacked(features: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor) -> Tensor:
    """[N, C] and [M, S], which the counts [B] divide into clouds, to [M, C, S]."""
    return features.new_empty(indices.shape[0], features.shape[1], indices.shape[1])


@operator("points.grouping", "M _ S, M S, B, B", kind="backward")
def gather_stacked_backward(
    grad: Tensor, indices: Tensor, point_counts: Tensor, row_counts: Tensor, points: int
) -> Tensor:
    return grad.new_empty(points, grad.shape[1])


@operator("points.grouping", "_ _, M T, M T")
def interpolate_rows(features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """[N, C] to [M, C]: the sum over the T taps of `indices` and `weights`, both [M, T]."""
    return features.new_empty(indices.shape[0], features.shape[1])


@operator("points.grouping", "M _, M T, M T", kind="backward")
def interpolate_rows_backward(grad: Tensor, indices: Tensor, weights: Tensor, points: int) -> Tensor:
    return grad.new_empty(points, grad.shape[1])


def _differentiate_features(forward: Any, backward: Any, point_axis: int) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])
        ctx.points = inputs[0].shape[point_axis]

    forward.register_autograd(lambda ctx, grad: (backward(grad, *ctx.saved_tensors, ctx.points),), save)


_differentiate_features(_gather_points, gather_points_backward, 2)
_differentiate_features(gather_stacked, gather_stacked_backward, 0)
_differentiate_features(interpolate_rows, interpolate_rows_backward, 0)
