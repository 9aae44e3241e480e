"""Reductions over voxels beside `scatter_reduce`."""

from functools import partial

import torch
from torch import Tensor

from tritonops._cases.inputs import generator
from tritonops._cases.points.voxelization import PILLARS
from tritonops._workloads.points.voxelization import cells_in_torch, cloud, grouped
from tritonops._workloads.workload import Race, Workload
from tritonops.compat import mmcv


def _scatter_in_torch(feats: Tensor, coors: Tensor, reduce_type: str) -> Tensor:
    inside, owners, sizes = grouped(coors)
    empty, index = feats.new_zeros(len(sizes), feats.shape[1]), owners[:, None].expand(-1, feats.shape[1])
    return empty.scatter_reduce(0, index, feats[inside], reduce_type.replace("max", "amax"), include_self=False)


def _scatter(count: int, channels: int, reduce_type: str, crowded: bool = False) -> Race:
    feats = torch.randperm(count * channels, generator=generator()).view(count, channels) / 2**20  # torch shares ties
    args = feats, cells_in_torch(cloud(count, crowded), *PILLARS), reduce_type
    return Race(lambda *call: mmcv.dynamic_scatter(*call)[0], _scatter_in_torch, args, judge_in_float64=True)


_Scatter = partial(Workload, "dynamic_scatter", peer="torch", wrt=(0,))


WORKLOADS = (
    _Scatter("dynamic PointPillars", "mean of 120,000 x 4", partial(_scatter, 120_000, 4, "mean")),
    _Scatter("dynamic PointPillars", "maximum of 120,000 x 64", partial(_scatter, 120_000, 64, "max"), slow=True),
    _Scatter(None, "mean of 1,200,000 x 4", partial(_scatter, 1_200_000, 4, "mean"), slow=True),
    _Scatter(None, "mean of 120,000 x 4 in one voxel", partial(_scatter, 120_000, 4, "mean", True)),
)
