"""PointNet++'s operators, at the sizes of MMDetection3D's configs. Any peer is plain torch."""

import torch
from torch import Tensor

from tritonops._cases.points.clouds import room
from tritonops._cases.points.grouping import interpolation, lookup
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _squared(centres: Tensor, points: Tensor) -> Tensor:
    x, y, z = (centres[:, :, None] - points[:, None]).unbind(3)
    return x * x + y * y + z * z


def _indexed(features: Tensor, indices: Tensor) -> Tensor:
    columns = indices.flatten(1).long()[:, None].expand(-1, features.shape[1], -1)
    return features.gather(2, columns).unflatten(2, indices.shape[1:])


def _farthest() -> Race:
    def peer(points: Tensor, samples: int) -> Tensor:
        gaps = points.new_full(points.shape[:2], torch.inf)
        chosen = [gaps.argmax(1, keepdim=True)]
        for _ in range(samples - 1):
            gaps = gaps.minimum(_squared(points.take_along_dim(chosen[-1][..., None], 1), points)[:, 0])
            chosen.append(gaps.argmax(1, keepdim=True))
        return torch.cat(chosen, 1).int()

    return Race(mmcv.furthest_point_sample, peer, (room(2, 20000), 512))


def _farthest_by_distances() -> Race:
    points = room(1, 4096)
    return Race(mmcv.furthest_point_sample_with_dist, None, (torch.cdist(points, points), 512))


def _balls() -> Race:
    points = room(2, 20000)
    return Race(mmcv.ball_query, None, (0.0, 0.2, 64, points, points[:, :2048]))


def _knn() -> Race:
    return Race(mmcv.knn, None, (32, room(2, 4096), room(2, 1024, seed=1)))


def _three_nn() -> Race:
    def peer(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        squared, indices = _squared(target, source).topk(3, largest=False)
        return squared.sqrt(), indices.int()

    return Race(mmcv.three_nn, peer, (room(2, 1024), room(2, 512, seed=1)))


def _gather() -> Race:
    return Race(mmcv.gather_points, _indexed, tuple(lookup((8, 288, 1024), 256).values()))


def _grouping() -> Race:
    points, features = room(2, 2048), lookup((2, 128, 2048))["features"]
    balls = mmcv.ball_query(0.0, 0.4, 32, points, points[:, :1024])
    return Race(mmcv.grouping_operation, _indexed, (features, balls), judge_in_float64=True)


def _interpolation() -> Race:
    def peer(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
        return (_indexed(features, indices) * weight[:, None]).sum(3)

    return Race(mmcv.three_interpolate, peer, tuple(interpolation((8, 256, 512), 1024).values()))


WORKLOADS = tuple(
    Workload(f"compat.mmcv.{name}", model, size, make, peer=peer, wrt=wrt)
    for name, model, size, make, peer, wrt in (
        ("furthest_point_sample", "VoteNet", "2 x 20,000 points to 512", _farthest, "torch", ()),
        ("furthest_point_sample_with_dist", "3DSSD", "4,096 points to 512", _farthest_by_distances, None, ()),
        ("ball_query", "VoteNet", "2 x 2,048 centres in 20,000 points", _balls, None, ()),
        ("knn", "PAConv", "32 of 4,096 points for 2 x 1,024 centres", _knn, None, ()),
        ("three_nn", "VoteNet", "2 x 1,024 centres in 512 points", _three_nn, "torch", ()),
        ("gather_points", "Group-Free-3D", "8 x 256 points of 288 channels", _gather, "torch", (0,)),
        ("grouping_operation", "VoteNet", "2 x 1,024 balls of 32, 128 channels", _grouping, "torch", (0,)),
        ("three_interpolate", "VoteNet", "8 x 1,024 points of 256 channels", _interpolation, "torch", (0,)),
    )
)
