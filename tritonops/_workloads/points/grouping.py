"""Reading points' features beside `torch.gather`."""

from functools import partial

from torch import Tensor

import tritonops
from tritonops._cases.points.clouds import room
from tritonops._cases.points.grouping import interpolation, lookup, stacked_interpolation
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _indexed(features: Tensor, indices: Tensor) -> Tensor:
    columns = indices.flatten(1).long()[:, None].expand(-1, features.shape[1], -1)
    return features.gather(2, columns).unflatten(2, indices.shape[1:])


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


def _stacked_interpolation() -> Race:
    def peer(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
        return (features[indices] * weight[..., None]).sum(1)

    return Race(tritonops.stack_three_interpolate, peer, tuple(stacked_interpolation((1, 256, 2048), 8192).values()))


_Read = partial(Workload, peer="torch", wrt=(0,))
WORKLOADS = (
    _Read("gather_points", "Group-Free-3D", "8 x 256 points of 288 channels", _gather),
    _Read("grouping_operation", "VoteNet", "2 x 1,024 balls of 32, 128 channels", _grouping),
    _Read("three_interpolate", "VoteNet", "8 x 1,024 points of 256 channels", _interpolation),
    _Read("stack_three_interpolate", "PointNet++", "8,192 points of 256 channels", _stacked_interpolation),
)
