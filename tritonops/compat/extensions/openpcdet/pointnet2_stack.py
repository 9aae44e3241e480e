"""`pointnet2_stack_cuda`, for clouds that are stacked end to end."""

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor
from tritonops._core.dtypes import INTEGERS
from tritonops.compat.extensions.openpcdet.pointnet2_batch import farthest_point_sampling_wrapper
from tritonops.compat.mmcv._entries import points as mmcv
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, fill
from tritonops.ops import grouping
from tritonops.ops._clouds import check_count, check_points, checked_counts
from tritonops.ops.farthest import stacked_farthest_points
from tritonops.ops.nearest import stack_three_nn
from tritonops.ops.voxel_query import voxel_query

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "voxel_query_wrapper",
]
LACKING = (
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
)


def stack_farthest_point_sampling_wrapper(
    points: Tensor, temp: Tensor, xyz_batch_cnt: Tensor, idx: Tensor, num_sampled_points: Tensor
) -> None:
    """The length of `idx` spares a sync for the sum of the counts."""
    names = "points", "xyz_batch_cnt", "num_sampled_points"
    check_points("points", points, "N")
    counts = checked_counts(names[1:], xyz_batch_cnt, num_sampled_points)
    check_one_device(names, (points, *counts))
    check_tensor("idx", idx, "M", dtypes=INTEGERS)
    check_count("idx", len(idx), "elements")
    fill("idx", idx, stacked_farthest_points(points, *counts, len(idx)))


def ball_query_wrapper(
    b: int, m: int, radius: float, nsample: int,
    new_xyz: Tensor, new_xyz_batch_cnt: Tensor, xyz: Tensor, xyz_batch_cnt: Tensor, idx: Tensor,
) -> None:  # fmt: skip
    mmcv.stack_ball_query_forward(new_xyz, new_xyz_batch_cnt, xyz, xyz_batch_cnt, idx, radius, nsample)


def voxel_query_wrapper(
    m: int, r1: int, r2: int, r3: int, nsample: int, radius: float, z_range: int, y_range: int, x_range: int,
    new_xyz: Tensor, xyz: Tensor, new_coords: Tensor, point_indices: Tensor, idx: Tensor,
) -> None:  # fmt: skip
    fill("idx", idx, voxel_query((z_range, y_range, x_range), radius, nsample, xyz, new_xyz, new_coords, point_indices))


def three_nn_wrapper(
    unknown: Tensor, unknown_batch_cnt: Tensor, known: Tensor, known_batch_cnt: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    distances, nearest = stack_three_nn(unknown, unknown_batch_cnt, known, known_batch_cnt)
    fill("dist2", dist2, distances.square_())
    fill("idx", idx, nearest)


def group_points_wrapper(
    b: int, m: int, c: int, nsample: int,
    features: Tensor, features_batch_cnt: Tensor, idx: Tensor, idx_batch_cnt: Tensor, out: Tensor,
) -> None:  # fmt: skip
    mmcv.stack_group_points_forward(features, features_batch_cnt, idx, idx_batch_cnt, out, b, c, m, nsample)


def group_points_grad_wrapper(
    b: int, m: int, c: int, n: int, nsample: int,
    grad_out: Tensor, idx: Tensor, idx_batch_cnt: Tensor, features_batch_cnt: Tensor, grad_features: Tensor,
) -> None:  # fmt: skip
    counts = idx_batch_cnt, features_batch_cnt
    mmcv.stack_group_points_backward(grad_out, idx, *counts, grad_features, b, c, m, n, nsample)


def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    fill("out", out, grouping.stack_three_interpolate(features, idx, weight))


def three_interpolate_grad_wrapper(grad_out: Tensor, idx: Tensor, weight: Tensor, grad_features: Tensor) -> None:
    grouping.check_interpolation(grad_features, idx, weight)
    check_upstream("grad_out", grad_out, grad_features, len(idx), grad_features.shape[1])
    gradient = grouping.interpolate_rows_backward(grad_out, idx, weight, len(grad_features))
    add_to("grad_features", grad_features, gradient)
