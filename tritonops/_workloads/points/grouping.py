"""Reading points' features beside `torch.gather`."""

from torch import Tensor

from tritonops._cases.points.clouds import room
from tritonops._cases.points.grouping import interpolation, lookup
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


WORKLOADS = (
    Workload("gather_points", "Group-Free-3D", "8 x 256 points of 288 channels", _gather, peer="torch", wrt=(0,)),
    Workload(
        "grouping_operation",
        "VoteNet",
        "2 x 1,024 balls of 32, 128 channels",
        _grouping,
        peer="torch",
        wrt=(0,),
    ),
    Workload(
        "three_interpolate",
        "VoteNet",
        "8 x 1,024 points of 256 channels",
        _interpolation,
        peer="torch",
        wrt=(0,),
    ),
)
