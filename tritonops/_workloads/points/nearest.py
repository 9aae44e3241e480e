"""Nearest neighbours beside a matrix of distances."""

from torch import Tensor

from tritonops._cases.points.clouds import counts, room
from tritonops._workloads.workload import Race, Workload, alone
from tritonops.compat import mmcv


def squared_distances(centres: Tensor, points: Tensor) -> Tensor:
    x, y, z = (centres[:, :, None] - points[:, None]).unbind(3)
    return x * x + y * y + z * z


def _knn() -> Race:
    return Race(mmcv.knn, None, (32, room(2, 4096), room(2, 1024, seed=1)))


def _three_nn() -> Race:
    def peer(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        squared, indices = squared_distances(target, source).topk(3, largest=False)
        return squared.sqrt(), indices.int()

    return Race(mmcv.three_nn, peer, (room(2, 1024), room(2, 512, seed=1)))


WORKLOADS = (
    Workload("knn", "PAConv", "32 of 4,096 points for 2 x 1,024 centres", _knn, peer=None),
    Workload("three_nn", "VoteNet", "2 x 1,024 centres in 512 points", _three_nn, peer="torch"),
    alone(
        "stack_three_nn",
        "PointNet++",
        "8,192 centres in 2 clouds of 1,024 points",
        lambda: (room(8192), counts(4500, 3692), room(2048, seed=1), counts(1024, 1024)),
    ),
)
