"""Sums over a bird's-eye grid beside `index_add`."""

from functools import partial

import torch
from torch import Tensor

import tritonops
from tritonops._cases.inputs import generator
from tritonops._workloads.workload import Race, Workload

SIDE = 360  # cells of 0.3 m


def _frustums(rows: int) -> Tensor:
    """The cells under six cameras' rays, at 88 columns and 118 depths. They crowd near the car."""
    camera, depth, row, column = torch.meshgrid(
        torch.arange(6.0), torch.arange(1, 60, 0.5), *(torch.linspace(-0.5, 0.5, n) for n in (rows, 88)), indexing="ij"
    )
    ahead = torch.polar(torch.ones(()), camera * torch.pi / 3) * (
        1 + depth * torch.complex(1 + 0.01 * row, 1.2 * column)
    )
    cells = (torch.view_as_real(ahead).view(-1, 2) / 0.3 + SIDE / 2).long()
    return torch.nn.functional.pad(cells[((cells >= 0) & (cells < SIDE)).all(1)], (0, 2))


def _in_torch(feats: Tensor, coords: Tensor, *size: int) -> Tensor:
    x, y, z, cloud = coords.unbind(1)
    cells = ((cloud * size[1] + z) * size[2] + x) * size[3] + y
    sums = feats.new_zeros(torch.Size(size).numel(), feats.shape[1]).index_add_(0, cells, feats)
    return sums.unflatten(0, size).movedim(4, 1).contiguous()


def _pool(rows: int, crowded: bool = False) -> Race:
    coords = _frustums(rows) * (not crowded)
    feats = torch.rand(len(coords), 80, generator=generator())
    return Race(tritonops.bev_pool, _in_torch, (feats, coords, 1, 1, SIDE, SIDE), judge_in_float64=True)


_Pool = partial(Workload, "bev_pool", peer="torch", wrt=(0,))
WORKLOADS = (
    _Pool("BEVFusion", "6 cameras of 32 x 88 x 118 points, 80 channels", partial(_pool, 32), slow=True),
    _Pool(None, "a tenth of those points", partial(_pool, 3)),
    _Pool(None, "a tenth of those points in one cell", partial(_pool, 3, True)),
)
