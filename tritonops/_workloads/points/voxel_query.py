"""Voxel R-CNN's neighbours of the grid points in each box."""

from typing import Any

import torch

from tritonops._cases.inputs import generator
from tritonops._cases.points.scenes import CAR, street
from tritonops._workloads.workload import alone

SHAPE, VOXEL, LOW = (11, 400, 352), torch.tensor([0.2, 0.2, 0.4]), torch.tensor([0.0, -40, -3])


def _arguments() -> tuple[Any, ...]:
    points, boxes = street(16_000, 128)
    voxels = ((points - LOW) / VOXEL).floor().long().flip(1)
    voxels = voxels[((voxels >= 0) & (voxels < torch.tensor(SHAPE))).all(1)].unique(dim=0)
    grid = torch.full(SHAPE, -1, dtype=torch.int32).index_put_(tuple(voxels.T), torch.arange(len(voxels)).int())
    shares = torch.rand(128, 216, 3, generator=generator()) - torch.tensor([0.5, 0.5, 0])
    centres = (boxes[:, None, :3] + shares * CAR).flatten(0, 1)
    cells = torch.nn.functional.pad(((centres - LOW) / VOXEL).floor().int().flip(1), (1, 0))
    return 4, 0.8, 16, (voxels.flip(1) + 0.5) * VOXEL + LOW, centres, cells, grid[None]


WORKLOADS = (alone("voxel_query", "Voxel R-CNN", "128 x 216 centres, each among 729 voxels", _arguments),)
