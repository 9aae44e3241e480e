"""`pointnet2_batch_cuda`. It takes its sizes first, and MMCV last."""

from torch import Tensor

from tritonops.compat.mmcv._entries import points as mmcv

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def farthest_point_sampling_wrapper(b: int, n: int, m: int, points: Tensor, temp: Tensor, idx: Tensor) -> None:
    mmcv.furthest_point_sampling_forward(points, temp, idx, b, n, m)


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, nsample: int, new_xyz: Tensor, xyz: Tensor, idx: Tensor
) -> None:
    mmcv.ball_query_forward(new_xyz, xyz, idx, b, n, m, 0, radius, nsample)


def three_nn_wrapper(b: int, n: int, m: int, unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor) -> None:
    mmcv.three_nn_forward(unknown, known, dist2, idx, b, n, m)


def gather_points_wrapper(b: int, c: int, n: int, npoints: int, points: Tensor, idx: Tensor, out: Tensor) -> None:
    mmcv.gather_points_forward(points, idx, out, b, c, n, npoints)


def gather_points_grad_wrapper(
    b: int, c: int, n: int, npoints: int, grad_out: Tensor, idx: Tensor, grad_points: Tensor
) -> None:
    mmcv.gather_points_backward(grad_out, idx, grad_points, b, c, n, npoints)


def group_points_wrapper(
    b: int, c: int, n: int, npoints: int, nsample: int, points: Tensor, idx: Tensor, out: Tensor
) -> None:
    mmcv.group_points_forward(points, idx, out, b, c, n, npoints, nsample)


def group_points_grad_wrapper(
    b: int, c: int, n: int, npoints: int, nsample: int, grad_out: Tensor, idx: Tensor, grad_points: Tensor
) -> None:
    mmcv.group_points_backward(grad_out, idx, grad_points, b, c, n, npoints, nsample)


def three_interpolate_wrapper(
    b: int, c: int, m: int, n: int, points: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    mmcv.three_interpolate_forward(points, idx, weight, out, b, c, m, n)


def three_interpolate_grad_wrapper(
    b: int, c: int, n: int, m: int, grad_out: Tensor, idx: Tensor, weight: Tensor, grad_points: Tensor
) -> None:
    mmcv.three_interpolate_backward(grad_out, idx, weight, grad_points, b, c, n, m)
