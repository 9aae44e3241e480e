"""Farthest point sampling beside a loop in torch."""

import torch
from torch import Tensor

from tritonops._cases.points.clouds import counts, room
from tritonops._workloads.points.nearest import squared_distances
from tritonops._workloads.workload import Race, Workload, alone
from tritonops.compat import mmcv


def _farthest() -> Race:
    def peer(points: Tensor, samples: int) -> Tensor:
        gaps = points.new_full(points.shape[:2], torch.inf)
        chosen = [gaps.argmax(1, keepdim=True)]
        for _ in range(samples - 1):
            gaps = gaps.minimum(squared_distances(points.take_along_dim(chosen[-1][..., None], 1), points)[:, 0])
            chosen.append(gaps.argmax(1, keepdim=True))
        return torch.cat(chosen, 1).int()

    return Race(mmcv.furthest_point_sample, peer, (room(2, 20000), 512))


def _farthest_by_distances() -> Race:
    points = room(1, 4096)
    return Race(mmcv.furthest_point_sample_with_dist, None, (torch.cdist(points, points), 512))


WORKLOADS = (
    Workload("furthest_point_sample", "VoteNet", "2 x 20,000 points to 512", _farthest, peer="torch"),
    Workload("furthest_point_sample_with_dist", "3DSSD", "4,096 points to 512", _farthest_by_distances, peer=None),
    alone(
        "stack_farthest_point_sample",
        "PV-RCNN++",
        "6 sectors of 20,000 points to 2,048",
        lambda: (room(20000), counts(6000, 1000, 3000, 5500, 2500, 2000), [615, 102, 307, 563, 256, 205]),
    ),
)
