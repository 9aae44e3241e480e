"""MMCV's operators for PointNet++: sampling a cloud, finding each sample's neighbours, and reading their features."""

from typing import Any

from torch import Tensor

from tritonops._core.checks import check_one_device, check_tensor, checked_flag, checked_float, checked_int, detached
from tritonops._core.dtypes import FLOATS, INTEGERS
from tritonops._core.sizes import unusual
from tritonops.ops import ball_query as balls
from tritonops.ops import farthest, grouping, nearest

MAX_COUNT, MAX_NEAREST = 2**30, 512


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """`mmcv.ops.furthest_point_sample`: the first point, and then each time the farthest from those already taken.

    Ties go to the lowest index, and points that aren't finite come last. Once all are taken the rest is 0.

    Args:
        points_xyz: `[B, N, 3]`.
        num_points: how many to take from each cloud.

    Returns:
        int32 `[B, num_points]`, all -1 if N is 0.
    """
    _check_points("points_xyz", points_xyz, "B", "N")
    return farthest.farthest_points(detached(points_xyz), checked_int("num_points", num_points, 0, MAX_COUNT))


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """`mmcv.ops.furthest_point_sample_with_dist`: `furthest_point_sample` by given distances.

    Args:
        points_dist: `[B, N, N]`, with the distances from a point in its row. A negative one counts as 0 and NaN as
            infinite. A point is finite if its distance to itself is.
        num_points: how many to take from each cloud.
    """
    check_tensor("points_dist", points_dist, "B", "N", "N", dtypes=FLOATS)
    check_tensor("points_dist", points_dist, "B", "N", points_dist.shape[1])
    _check_count("points_dist", points_dist.shape[1], "points")
    return farthest.farthest_by_distances(detached(points_dist), checked_int("num_points", num_points, 0, MAX_COUNT))


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """`mmcv.ops.ball_query`: the first points at a distance in `[min_radius, max_radius)` from each centre, or of 0.

    Args:
        min_radius: at least 0.
        max_radius: above `min_radius`.
        sample_num: the length of each list. A ball with fewer points repeats its first.
        xyz: `[B, N, 3]`, or stacked clouds `[N, 3]`.
        center_xyz: `[B, M, 3]`, or stacked `[M, 3]`.
        xyz_batch_cnt: for stacked clouds, the integers `[B]` of points in each.
        center_xyz_batch_cnt: likewise, of centres.

    Returns:
        int32 `[B, M, sample_num]`, where an empty ball is all 0, or all -1 if N is 0. Stacked, `[M, sample_num]`, where
        indices count from their cloud's start, and an empty ball is -1 and then zeros.
    """
    inner, outer = checked_float("min_radius", min_radius, 0), checked_float("max_radius", max_radius)
    if inner >= outer:
        raise ValueError(f"max_radius must be above min_radius, got {outer} and {inner}")
    samples = checked_int("sample_num", sample_num, 0, MAX_COUNT)
    if xyz_batch_cnt is None and center_xyz_batch_cnt is None:
        _check_clouds("xyz", xyz, "center_xyz", center_xyz)
        return balls.ball_query(detached(xyz), detached(center_xyz), inner, outer, samples)
    names = "xyz", "center_xyz", "xyz_batch_cnt", "center_xyz_batch_cnt"
    counts = _checked_counts(names[2:], xyz_batch_cnt, center_xyz_batch_cnt)
    _check_points("xyz", xyz, "N")
    _check_points("center_xyz", center_xyz, "M")
    check_one_device(names, (xyz, center_xyz, *counts))
    return balls.stacked_ball_query(detached(xyz), detached(center_xyz), *counts, inner, outer, samples)


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`mmcv.ops.knn`: the `k` nearest points to each centre, nearest first. Ties go to the lowest index.

    Args:
        k: from 1 to 512.
        xyz: `[B, N, 3]`.
        center_xyz: `[B, M, 3]`. The default is `xyz`.
        transposed: both are `[B, 3, ...]` instead.

    Returns:
        int32 `[B, k, M]`. Where there are too few finite points the rest is 0, or -1 if N is 0.
    """
    k, center_xyz = checked_int("k", k, 1, MAX_NEAREST), xyz if center_xyz is None else center_xyz
    if checked_flag("transposed", transposed):
        check_tensor("xyz", xyz, "B", 3, "N")
        check_tensor("center_xyz", center_xyz, xyz.shape[0], 3, "M")
        xyz, center_xyz = xyz.mT, center_xyz.mT
    _check_clouds("xyz", xyz, "center_xyz", center_xyz)
    return nearest.knn(detached(xyz), detached(center_xyz), k)


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.three_nn`: the three nearest sources to each target, as `knn` finds them.

    Args:
        target: `[B, M, 3]`.
        source: `[B, N, 3]`.

    Returns:
        Distances with the type of `target` and no gradient, and int32 indices, both `[B, M, 3]`. A neighbour that is
        missing is infinitely far.
    """
    _check_clouds("target", target, "source", source)
    return nearest.three_nn(detached(source), detached(target))


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """`mmcv.ops.gather_points`: the features of the points that `indices` name.

    Args:
        features: `[B, C, N]`.
        indices: integers `[B, M]`. A negative one gives 0, and one of N or more NaN. Neither passes a gradient.

    Returns:
        `[B, C, M]`. Differentiable in `features`.
    """
    check_lookup(features, indices, "M")
    return grouping.gather_points(features, indices.unsqueeze(2), None)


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
        grouped = grouping.gather_points(features, indices.flatten(1).unsqueeze(2), None)
        return grouped.view(*features.shape[:2], *indices.shape[1:])
    counts = checked_stack(features, indices, features_batch_cnt, indices_batch_cnt)
    return grouping.gather_stacked(features, indices, *counts)


def checked_stack(
    features: Tensor, indices: Tensor, features_batch_cnt: Tensor | None, indices_batch_cnt: Tensor | None
) -> tuple[Tensor, Tensor]:
    names = "features", "indices", "features_batch_cnt", "indices_batch_cnt"
    counts = _checked_counts(names[2:], features_batch_cnt, indices_batch_cnt)
    check_tensor("features", features, "N", "C", dtypes=FLOATS)
    check_tensor("indices", indices, "M", "S", dtypes=INTEGERS)
    _check_count("features", features.shape[0], "points")
    _check_count("indices", indices.numel(), "elements")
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
    return grouping.gather_points(features, indices, detached(weight))


def _check_count(name: str, count: int, things: str) -> None:
    if unusual(count > MAX_COUNT, f"more than 2**30 {things}"):
        raise ValueError(f"{name} must have at most 2**30 {things}, got {count}")


def _check_points(name: str, points: Tensor, *leading: Any) -> None:
    check_tensor(name, points, *leading, 3, dtypes=FLOATS)
    _check_count(name, points.shape[-2], "points")


def _check_clouds(name1: str, first: Tensor, name2: str, second: Tensor) -> None:
    _check_points(name1, first, "B", "N")
    _check_points(name2, second, first.shape[0], "M")
    if first.device != second.device:
        check_one_device((name1, name2), (first, second))


def check_lookup(features: Tensor, indices: Tensor, *trailing: Any) -> None:
    check_tensor("features", features, "B", "C", "N", dtypes=FLOATS)
    check_tensor("indices", indices, features.shape[0], *trailing, dtypes=INTEGERS)
    _check_count("indices", indices.numel(), "elements")


def _checked_counts(names: tuple[str, str], first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor]:
    if first is None or second is None:
        raise ValueError(f"{names[0]} and {names[1]} must be given together")
    check_tensor(names[0], first, "B", dtypes=INTEGERS)
    check_tensor(names[1], second, first.shape[0], dtypes=INTEGERS)
    return first, second
