"""Entry points for neighbourhoods and voxels."""

import math

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor, checked_int
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv._entries.common import add_to, check_upstream, entry, fill, fill_start
from tritonops.ops import grouping, scatter


@entry
def furthest_point_sampling_forward(
    points_tensor: Tensor, temp_tensor: Tensor, idx_tensor: Tensor, b: int, n: int, m: int
) -> None:
    fill("idx_tensor", idx_tensor, ours.furthest_point_sample(points_tensor, m))


@entry
def furthest_point_sampling_with_dist_forward(
    points_tensor: Tensor, temp_tensor: Tensor, idx_tensor: Tensor, b: int, n: int, m: int
) -> None:
    fill("idx_tensor", idx_tensor, ours.furthest_point_sample_with_dist(points_tensor, m))


@entry
def ball_query_forward(
    new_xyz_tensor: Tensor, xyz_tensor: Tensor, idx_tensor: Tensor,
    b: int, n: int, m: int, min_radius: float, max_radius: float, nsample: int,
) -> None:  # fmt: skip
    balls = ours.ball_query(min_radius, max_radius, nsample, xyz_tensor, new_xyz_tensor)
    fill("idx_tensor", idx_tensor, balls)


@entry
def stack_ball_query_forward(
    new_xyz_tensor: Tensor, new_xyz_batch_cnt: Tensor, xyz_tensor: Tensor, xyz_batch_cnt: Tensor, idx_tensor: Tensor,
    max_radius: float, nsample: int,
) -> None:  # fmt: skip
    clouds = xyz_tensor, new_xyz_tensor, xyz_batch_cnt, new_xyz_batch_cnt
    fill("idx_tensor", idx_tensor, ours.ball_query(0, max_radius, nsample, *clouds))


@entry
def knn_forward(
    xyz_tensor: Tensor, new_xyz_tensor: Tensor, idx_tensor: Tensor, dist2_tensor: Tensor,
    b: int, n: int, m: int, nsample: int,
) -> None:  # fmt: skip
    nearest = ours.knn(nsample, xyz_tensor, new_xyz_tensor).mT
    squares = (ours.grouping_operation(xyz_tensor.mT, nearest) - new_xyz_tensor.mT[..., None]).square().sum(1)
    squares[..., xyz_tensor.shape[1] :] = math.inf  # the neighbours that a small cloud lacks
    fill("idx_tensor", idx_tensor, nearest)
    fill("dist2_tensor", dist2_tensor, squares)


@entry
def three_nn_forward(
    unknown_tensor: Tensor, known_tensor: Tensor, dist2_tensor: Tensor, idx_tensor: Tensor, b: int, n: int, m: int
) -> None:
    distances, nearest = ours.three_nn(unknown_tensor, known_tensor)
    fill("dist2_tensor", dist2_tensor, distances.square())
    fill("idx_tensor", idx_tensor, nearest)


@entry
def gather_points_forward(
    points_tensor: Tensor, idx_tensor: Tensor, out_tensor: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    fill("out_tensor", out_tensor, ours.gather_points(points_tensor, idx_tensor))


@entry
def gather_points_backward(
    grad_out_tensor: Tensor, idx_tensor: Tensor, grad_points_tensor: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    grouping.check_lookup(grad_points_tensor, idx_tensor, "M")
    _spread(grad_out_tensor, idx_tensor[..., None], None, grad_points_tensor)


@entry
def group_points_forward(
    points_tensor: Tensor, idx_tensor: Tensor, out_tensor: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    fill("out_tensor", out_tensor, ours.grouping_operation(points_tensor, idx_tensor))


@entry
def group_points_backward(
    grad_out_tensor: Tensor, idx_tensor: Tensor, grad_points_tensor: Tensor,
    b: int, c: int, n: int, npoints: int, nsample: int,
) -> None:  # fmt: skip
    grouping.check_lookup(grad_points_tensor, idx_tensor, "M", "S")
    _spread(grad_out_tensor, idx_tensor[..., None], None, grad_points_tensor)


@entry
def three_interpolate_forward(
    points_tensor: Tensor, idx_tensor: Tensor, weight_tensor: Tensor, out_tensor: Tensor, b: int, c: int, m: int, n: int
) -> None:
    fill("out_tensor", out_tensor, ours.three_interpolate(points_tensor, idx_tensor, weight_tensor))


@entry
def three_interpolate_backward(
    grad_out_tensor: Tensor, idx_tensor: Tensor, weight_tensor: Tensor, grad_points_tensor: Tensor,
    b: int, c: int, n: int, m: int,
) -> None:  # fmt: skip
    grouping.check_lookup(grad_points_tensor, idx_tensor, "M", 3)
    check_tensor("weight_tensor", weight_tensor, *idx_tensor.shape, dtypes=FLOATS)
    _spread(grad_out_tensor, idx_tensor, weight_tensor, grad_points_tensor)


def _spread(grad: Tensor, indices: Tensor, weights: Tensor | None, target: Tensor) -> None:
    """`indices` has each result's taps last."""
    check_upstream("grad_out_tensor", grad, target, *target.shape[:2], *indices.shape[1:-1])
    gradient = grouping.gather_points_backward(grad.flatten(2), indices.flatten(1, -2), weights, target.shape[2])
    add_to("grad_points_tensor", target, gradient)


@entry
def stack_group_points_forward(
    features_tensor: Tensor, features_batch_cnt_tensor: Tensor, idx_tensor: Tensor, idx_batch_cnt_tensor: Tensor,
    out_tensor: Tensor, b: int, c: int, m: int, nsample: int,
) -> None:  # fmt: skip
    counts = features_batch_cnt_tensor, idx_batch_cnt_tensor
    fill("out_tensor", out_tensor, ours.grouping_operation(features_tensor, idx_tensor, *counts))


@entry
def stack_group_points_backward(
    grad_out_tensor: Tensor, idx_tensor: Tensor, idx_batch_cnt_tensor: Tensor, features_batch_cnt_tensor: Tensor,
    grad_features_tensor: Tensor, b: int, c: int, m: int, n: int, nsample: int,
) -> None:  # fmt: skip
    target = grad_features_tensor
    counts = grouping.checked_stack(target, idx_tensor, features_batch_cnt_tensor, idx_batch_cnt_tensor)
    check_upstream("grad_out_tensor", grad_out_tensor, target, len(idx_tensor), target.shape[1], idx_tensor.shape[1])
    gradient = grouping.gather_stacked_backward(grad_out_tensor, idx_tensor, *counts, len(target))
    add_to("grad_features_tensor", target, gradient)


@entry
def dynamic_voxelize_forward(points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int) -> None:
    checked_int("NDim", NDim, 3, 3)
    cells = ours.voxelization(points, voxel_size.tolist(), coors_range.tolist(), -1)
    assert isinstance(cells, Tensor)
    fill("coors", coors, cells)


@entry
def hard_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, voxels: Tensor, coors: Tensor,
    num_points_per_voxel: Tensor, voxel_num: Tensor, max_points: int, max_voxels: int, NDim: int, deterministic: bool,
) -> None:  # fmt: skip
    checked_int("NDim", NDim, 3, 3)
    limits = checked_int("max_points", max_points, 1), checked_int("max_voxels", max_voxels)
    members, cells, counts = ours.voxelization(points, voxel_size.tolist(), coors_range.tolist(), *limits)
    fill_start("voxels", voxels, members)
    fill_start("coors", coors, cells)
    fill_start("num_points_per_voxel", num_points_per_voxel, counts)
    fill("voxel_num", voxel_num, torch.tensor(len(cells), device="cpu"))


@entry
def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    reduced, cells, owners, spans = scatter.scatter_with_spans(feats, coors, reduce_type)
    return [reduced, cells, owners, spans[:, 1] - spans[:, 0]]


@entry
def dynamic_point_to_voxel_backward(
    grad_feats: Tensor, grad_reduced_feats: Tensor, feats: Tensor, reduced_feats: Tensor,
    coors_idx: Tensor, reduce_count: Tensor, reduce_type: str,
) -> None:  # fmt: skip
    check_choice("reduce_type", reduce_type, ("max", "sum", "mean"))
    check_tensor("feats", feats, "N", "C", dtypes=FLOATS)
    check_tensor("reduced_feats", reduced_feats, "M", feats.shape[1], dtypes=FLOATS)
    check_tensor("coors_idx", coors_idx, len(feats), dtypes=INTEGERS)
    check_tensor("reduce_count", reduce_count, len(reduced_feats), dtypes=INTEGERS)
    check_one_device(("feats", "reduced_feats", "coors_idx"), (feats, reduced_feats, coors_idx))
    check_upstream("grad_reduced_feats", grad_reduced_feats, feats, *reduced_feats.shape)
    spans = torch.nn.functional.pad(reduce_count.int()[:, None], (1, 0)) if reduce_type == "mean" else None
    winners = _first_holders(feats, reduced_feats, coors_idx) if reduce_type == "max" else None
    fill("grad_feats", grad_feats, scatter.scatter_points_backward(grad_reduced_feats, coors_idx.int(), spans, winners))


def _first_holders(feats: Tensor, maxima: Tensor, owners: Tensor) -> Tensor:
    """The first point that equals each maximum, or -1. MMCV's callers don't keep that from the forward pass."""
    count, rows = len(feats), (owners.long() + 1)[:, None].expand_as(feats)
    holds = feats == torch.nn.functional.pad(maxima, (0, 0, 1, 0)).gather(0, rows)  # row 0 is for no voxel
    points = torch.arange(count, dtype=torch.int32, device=feats.device)[:, None].where(holds, count)
    first = points.new_full((len(maxima) + 1, feats.shape[1]), count).scatter_reduce_(0, rows, points, "amin")[1:]
    return first.where(first < count, -1)
