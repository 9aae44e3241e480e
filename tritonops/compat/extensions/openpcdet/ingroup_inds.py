"""`ingroup_inds_cuda`. Only DSVT calls it, but OpenPCDet's models don't import without it."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops._core.dtypes import INTEGERS
from tritonops.compat.mmcv._entries.common import fill

__all__ = ["forward"]


def forward(group_inds: Tensor, out_inds: Tensor) -> None:
    """Numbers the members of each group from 0, in their order. The compiled code's order is that of its atomics."""
    check_tensor("group_inds", group_inds, "N", dtypes=INTEGERS)
    groups, order = group_inds.sort(stable=True)
    places = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
    fill("out_inds", out_inds, torch.empty_like(places).scatter_(0, order, places))
